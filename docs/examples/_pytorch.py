import torch

import chainer_ext

inputs = torch.linspace(-1, 1, 200).reshape(100, 2)
targets = inputs.sum(1, keepdim=True)

# start
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
with chainer_ext.Run("result") as run:
    run.track(model=model, optimizer=optimizer)
    run.resume()
    while run.iteration < 200 and not run.stopped:
        batch = torch.randint(len(inputs), (16,))
        loss = torch.nn.functional.mse_loss(model(inputs[batch]), targets[batch])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.step(loss=loss)
# end

assert torch.nn.functional.mse_loss(model(inputs), targets) < 0.01
