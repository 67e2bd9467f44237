"""The dataset for NLVR2: sentences that are true or false of a pair of images."""

from mmpretrain.registry import DATASETS

from vlc_mm.datasets.records import RecordDataset


@DATASETS.register_module()
class NLVRDataset(RecordDataset):
    """Sentences that are true or false of a pair of images, in the `nlvr2` format.

    Set `ann_file` to NLVR2's `train.json`, `dev.json` or `test1.json`, or to JSON Lines of your
    own.

    A sample has two paths in `img_path`, a `text`, an `identifier`, and a `gt_label` of 0 or 1.
    """

    task = 'nlvr2'
    label_keys = ('gt_label',)
