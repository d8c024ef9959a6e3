from _model import make_trainer

import chainer_ext

for _launch in range(2):
    # start
    result = {"training_time": 0.0, "observation": []}
    for tag in ["water", "ice"]:
        trainer = make_trainer(out=f"result/{tag}")
        with chainer_ext.Manager(tag, trainer, result) as manager:
            manager.resume()
            trainer.run()
    # end
    assert [row["tag"] for row in result["observation"]] == ["water", "ice"]
