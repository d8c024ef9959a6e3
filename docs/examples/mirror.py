import shutil

from _model import make_trainer

import chainer_ext

url = "file://backup"  # Such as "s3://bucket/run".

for epochs in (2, 4):
    trainer = make_trainer(epochs=epochs)
    # start
    with chainer_ext.Manager("digits", trainer, mirror=url) as manager:
        resumed = manager.resume()
        trainer.run()
    # end
    shutil.rmtree(trainer.out)

assert resumed
