import json
from pathlib import Path

from _model import make_trainer

import chainer_ext

trainer = make_trainer()
Path("result").mkdir()
Path("result/commands").write_text('weight_norm {"link": "predictor"} at epoch 1\n')


# start
def weight_norm(trainer, body):
    link = trainer.updater.get_optimizer("main").target[body["link"]]
    return {"norm": link.xp.linalg.norm(link.W.array)}


commands = chainer_ext.CommandsExtension()
commands.add_receiver("weight_norm", weight_norm)
trainer.extend(commands)
# end

trainer.run()
(entry,) = json.loads(Path("result/commands").read_text())
assert entry["response"]["epoch"] == 1
assert entry["response"]["body"]["norm"] > 0
