from _model import make_trainer

import chainer_ext

trainer = make_trainer()

# start
persist = chainer_ext.Persist("model")
persist.track_best("main/loss", "min")
trainer.extend(persist)
trainer.extend(chainer_ext.Snapshotter("history", "all", keep_last=2))
trainer.extend(chainer_ext.CommandsExtension())
with chainer_ext.Manager("digits", trainer) as manager:
    manager.resume()
    trainer.run()
# end

assert persist.describe["finish"] != "N/A" and persist.get_checkpoint() == ["loss_1"]
