import chainer
import chainerrl
import gym
import numpy

import chainer_ext

chainerrl.misc.set_random_seed(0)
env = gym.make("CartPole-v1")
env.seed(0)
env.action_space.seed(0)
q_function = chainerrl.q_functions.FCStateQFunctionWithDiscreteAction(4, 2, 16, 1)
optimizer = chainer.optimizers.Adam().setup(q_function)
agent = chainerrl.agents.DQN(
    q_function,
    optimizer,
    chainerrl.replay_buffer.ReplayBuffer(1000),
    gamma=0.99,
    explorer=chainerrl.explorers.ConstantEpsilonGreedy(0.2, env.action_space.sample),
    replay_start_size=50,
    target_update_interval=40,
    phi=lambda observation: observation.astype(numpy.float32),
)

# start
episode = {"observation": env.reset(), "reward": 0.0}
with chainer_ext.Run("result", trigger=(100, "iteration")) as run:
    run.track(optimizer=optimizer, agent=agent, env=env, episode=episode)
    run.resume()
    while run.iteration < 400 and not run.stopped:
        action = agent.act_and_train(episode["observation"], episode["reward"])
        observation, reward, done, _ = env.step(action)
        if done:
            agent.stop_episode_and_train(observation, reward, done)
            observation, reward = env.reset(), 0.0
        episode.update(observation=observation, reward=reward)
        run.step(**dict(agent.get_statistics()))
# end

chainer.serializers.save_npz("final.0.npz", q_function)
