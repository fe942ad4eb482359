from rllib_llm.rewards.grader import Grader
from rllib_llm.rewards.resolve import resolve_rewards
from tests.rewards.helpers import group, scores


def test_a_grader_kills_and_replaces_its_worker_inside_a_ray_actor(ray_cluster):
    import ray

    @ray.remote(num_cpus=0)
    class Runner:
        def grade(self, rewards, submissions):
            return Grader(rewards, timeout_s=0.5).submit(submissions).result()

    rewards = resolve_rewards(lambda solution_str, **_: sum(range(int(solution_str))))
    runner = Runner.remote()
    grades = ray.get(runner.grade.remote(rewards, group([str(10**15), "3"])))
    ray.kill(runner)
    assert (scores(grades), grades[0].timed_out) == ([0, 3], True)
