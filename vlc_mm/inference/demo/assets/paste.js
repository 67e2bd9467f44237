// Gradio's file component has no paste handler, so pass a pasted image to its input.
document.addEventListener('paste', (event) => {
  const input = document.querySelector('#drop input[type=file]');
  if (input && event.clipboardData.files.length) {
    event.preventDefault();
    input.files = event.clipboardData.files;
    input.dispatchEvent(new Event('change'));
  }
});
