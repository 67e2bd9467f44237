# The paper names RandAugment without its settings: 2 operations at magnitude 9 of 30 are ViLT's.
# Operations that change hues are left out, because captions name colours.
rand_augment = dict(
    type='RandAugment',
    policies=[
        dict(type='AutoContrast'),
        dict(type='Equalize'),
        dict(type='Rotate', magnitude_range=(0, 30)),
        dict(type='Contrast', magnitude_range=(0, 0.9)),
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
    hparams=dict(pad_val=[104, 116, 124], interpolation='bicubic'),
)
