# The 4M set with VQA, GQA, Visual Genome's questions, Flickr30K and Open Images.
_base_ = './corpus_4m.py'

corpus = _base_.corpus
more_corpora = [
    dict(corpus, ann_file='vqa/v2_OpenEnded_mscoco_train2014_questions.json', data_prefix='coco'),
    dict(
        corpus,
        ann_file='gqa/train_balanced_questions.json',
        data_prefix='vg',
        image_info='vg/image_data.json',
    ),
    # The paper has 931K questions on 87K photos.
    dict(corpus, ann_file='vg/question_answers.json', data_prefix='vg', texts_per_image=11),
    dict(corpus, ann_file='flickr30k/dataset_flickr30k.json', data_prefix='flickr30k/images'),
    # The paper takes VinVL's captions for 1.67M photos. Open Images' own cover fewer.
    dict(
        corpus,
        ann_file='open_images/open_images_train_v6_captions.jsonl',
        data_prefix='open_images/train',
        image_info='open_images/train-images-boxable-with-rotation.csv',
    ),
]

train_dataloader = dict(dataset=dict(datasets=_base_.corpora + more_corpora))
