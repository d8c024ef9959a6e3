from _model import make_trainer

import chainer_ext

trainer = make_trainer()

# start
trainer.extend(chainer_ext.CommandsExtension())
with chainer_ext.Manager("digits", trainer) as manager:
    manager.resume()
    trainer.run()
# end

assert trainer.updater.epoch == 3
assert [row["tag"] for row in manager.result["observation"]] == ["digits"]
