# The paper names RandAugment without its settings. These are ViLT's: 2 operations at magnitude 9 of
# 30. As usual in MMPretrain, each operation is applied half the time. Operations that change hues
# are left out, because captions name colors.
rand_augment = dict(
    type='QuickRandAugment',
    policies=[
        dict(type='QuickAutoContrast'),
        dict(type='QuickEqualize'),
        dict(type='Rotate', magnitude_range=(0, 30)),
        dict(type='QuickContrast', magnitude_range=(0, 0.9)),
        dict(type='Brightness', magnitude_range=(0, 0.9)),
        dict(type='Sharpness', magnitude_range=(0, 0.9)),
        dict(type='Shear', magnitude_range=(0, 0.3), direction='horizontal'),
        dict(type='Shear', magnitude_range=(0, 0.3), direction='vertical'),
        dict(type='Translate', magnitude_range=(0, 0.3), direction='horizontal'),
        dict(type='Translate', magnitude_range=(0, 0.3), direction='vertical'),
    ],
    num_policies=2,
    magnitude_level=9,
    total_level=30,
    hparams=dict(pad_val=[104, 116, 124], interpolation='bilinear'),
)
