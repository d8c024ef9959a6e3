from _model import make_trainer

import chainer_ext


# start
def train(epochs):
    trainer = make_trainer("result", epochs)  # Your code: a new model, optimizer and trainer.
    trainer.extend(chainer_ext.CommandsExtension())
    with chainer_ext.Manager("digits", trainer) as manager:
        manager.resume()
        trainer.run()
    return trainer


trainer = train(epochs=3)
trainer = train(epochs=5)  # Trains only epochs 4 and 5.
# end
assert trainer.updater.epoch == 5
