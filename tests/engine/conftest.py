import pytest
from PIL import Image

from vlc_mm.visualization import curves_hook


@pytest.fixture(autouse=True)
def blank_curves(monkeypatch):
    """Plotting adds 0.2 s to each of these many tiny runs. tests/visualization checks the plots."""
    monkeypatch.setattr(curves_hook, 'plot_curves', lambda *_: Image.new('RGB', (1, 1)))
