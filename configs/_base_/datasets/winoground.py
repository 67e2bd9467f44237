_base_ = './kilogram.py'

data_root = 'data/winoground'
test_dataloader = dict(dataset=dict(type='WinogroundDataset', data_root=data_root))
test_evaluator = dict(type='WinogroundMetric')
