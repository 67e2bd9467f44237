// Gradio's file component has no paste handler, so pass a pasted image to its input.
document.addEventListener('paste', (event) => {
  const input = document.querySelector('#drop input[type=file]');
  if (input && event.clipboardData.files.length) {
    event.preventDefault();
    input.files = event.clipboardData.files;
    input.dispatchEvent(new Event('change'));
  }
});

// Refuse a large file before Gradio sees it, because Gradio's message shows the name as HTML.
function checkSize(event) {
  if (!event.target.closest?.('#drop')) return;
  const message = document.querySelector('#too-large');
  const limit = Number(message.dataset.limit);
  const files = [...((event.dataTransfer ?? event.target).files ?? [])];
  const large = files.find((file) => file.size > limit * 2 ** 20);
  message.textContent = large ? `${large.name} is over ${limit} MB, so use a smaller photo.` : '';
  if (large) {
    event.preventDefault();
    event.stopPropagation();
    event.target.value = '';  // Otherwise, choosing the same file again would send no event.
  }
}
document.addEventListener('change', checkSize, true);
document.addEventListener('drop', checkSize, true);
