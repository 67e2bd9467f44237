"""A run's picture of its curves shows what its log says, however often it was interrupted."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from tests.runs import assert_identical, logged, weights, write_config
from vlc_mm.apis import load_config, train
from vlc_mm.errors import SavedInterrupt
from vlc_mm.visualization import curves, curves_hook

OPTIONS = dict(default_hooks__checkpoint__save_best='mlm_loss', train_cfg__val_interval=2)


def run(folder, scenes, resume=None, hooks=(), **options):
    hooks = [dict(type='ScriptedScores', best=4), *hooks]
    config = write_config(folder, scenes, hooks=hooks, **{**OPTIONS, **options})
    return train(load_config(config), resume and str(resume))


@pytest.fixture
def drawn(monkeypatch):
    """For each picture, the points of each line by its panel and its label."""
    pictures, render = [], curves.render_figure

    def observe(figure):
        lines = ((axes.get_title('left'), line) for axes in figure.axes for line in axes.lines)
        points = {(title, line.get_label()): line.get_xydata().tolist() for title, line in lines}
        pictures.append(points)
        return render(figure)

    monkeypatch.setattr(curves, 'render_figure', observe)
    return pictures


@pytest.fixture(scope='module')
def unbroken(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp('unbroken')
    run(folder, scenes, log_processor__window_size=1)
    return folder


def assert_shows(picture, folder):
    rows = logged(folder)
    for panel, name in ('Training loss', 'loss_mlm'), ('Validation score', 'itm_accuracy'):
        expected = [[row['step'], row[name]] for row in rows if name in row]
        np.testing.assert_allclose(picture[panel, name], expected)
    assert picture['Validation loss', 'best checkpoint:\n0.25 at update 4'] == [[4, 0.25]]


@pytest.mark.slow
def test_ctrl_c_leaves_a_picture_and_a_resumed_run_completes_it(unbroken, scenes, tmp_path, drawn):
    with pytest.raises(SavedInterrupt):
        run(tmp_path, scenes, hooks=[dict(type='SignalSelf', update=3, name='SIGINT')])
    assert [update for update, _ in drawn[-1]['Training loss', 'loss']] == [1, 2, 3]
    assert Image.open(tmp_path / 'curves.png').format == 'PNG'
    run(tmp_path, scenes, 'auto')
    assert_shows(drawn[-1], unbroken)
    assert (tmp_path / 'curves.png').read_bytes() == (unbroken / 'curves.png').read_bytes()


@pytest.mark.slow
def test_a_branch_is_redrawn_as_it_goes_and_doubles_no_point(
    unbroken, scenes, tmp_path, drawn, monkeypatch
):
    monkeypatch.setattr(curves_hook, '_MIN_SECONDS_BETWEEN_PICTURES', 0)
    run(tmp_path, scenes, unbroken / 'iter_2.pth', default_hooks__checkpoint__interval=5)
    assert [len(picture['Training loss', 'loss']) for picture in drawn] == [4, 5, 6]
    assert_shows(drawn[-1], unbroken)


@pytest.mark.slow
def test_a_failure_to_draw_changes_no_weight(unbroken, scenes, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(curves_hook, '_MIN_SECONDS_BETWEEN_PICTURES', 0)
    monkeypatch.setattr(Figure, 'add_axes', lambda *_, **__: 1 / 0)
    run(tmp_path, scenes)
    assert capsys.readouterr().out.count('curves.png cannot be drawn (ZeroDivisionError') == 1
    assert_identical(weights(tmp_path), weights(unbroken))


def test_a_long_curve_keeps_a_bounded_number_of_exact_means():
    values, points = np.random.rand(12_345), []
    for update, value in enumerate(values, 1):
        curves_hook.add_point(points, update, float(value))
        assert len(points) <= 400
    groups = np.split(np.arange(len(values)), range(32, len(values), 32))
    expected = [[group.mean() + 1, values[group].mean(), len(group)] for group in groups]
    np.testing.assert_allclose(points, expected)
