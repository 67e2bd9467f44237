"""Scores of captions against their references, computed on lists of words without torch.

`cider.py` has CIDEr-D, which is also the training reward. `coco.py` adds BLEU and ROUGE-L, and
`java.py` runs METEOR and SPICE. `result_files.py` reads the files of `vlc-mm score-captions`; it
alone imports torch, through the JSON reader of `vlc_mm.datasets`.
"""
