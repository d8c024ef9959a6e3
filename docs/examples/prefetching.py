import chainer

import chainer_ext

dataset = list(range(32))

# start
iterator = chainer.iterators.MultithreadIterator(
    dataset, batch_size=32, order_sampler=chainer_ext.ChainedOrderSampler(seed=0)
)
# end

first, second = next(iterator), next(iterator)
assert sorted(first) == sorted(second) == dataset
assert first != second
iterator.finalize()
