"""Plays an episode with a user's agent, whose requests may come at any time and side by side."""

import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from rllib_llm.agents import api
from rllib_llm.agents.worker import Ending
from rllib_llm.errors import EnvError
from rllib_llm.rewards.submission import Submission
from rllib_llm.rollout.agent_turns import AgentTurns, Exchange
from rllib_llm.rollout.stage import LiveGroup, OnEnd, Stage
from rllib_llm.trajectory import Episode, FinishReason

# An agent that takes every refusal as a reason to ask again would never end.
MAX_REFUSALS = 16


@dataclass(eq=False)
class _Call:
    asked: api.ChatRequest
    answer: Future[list[api.Choice]] = field(default_factory=Future)
    exchanges: list[Exchange] = field(default_factory=list)


class AgentPlay:
    """The server's and the agent's threads only ring its bell. All else happens on the stage."""

    def __init__(self, stage: Stage, owner: LiveGroup, episode: Episode, on_end: OnEnd):
        assert owner.rules.agent is not None
        self._stage, self._episode, self._on_end = stage, episode, on_end
        self._rules, self._agent, self._row = owner.rules, owner.rules.agent, owner.group.row
        self._turns = AgentTurns(episode, owner.seed, owner.rules)
        self._key = self._agent.endpoint.issue_key(self._post)
        self._lock = threading.RLock()
        self._bell: Future[None] = Future()
        self._posted: list[_Call] = []
        self._unanswered: list[_Call] = []
        self._ending: Ending | None = None
        self._is_closed = False
        self._refusals_in_a_row = 0

    def start(self) -> None:
        # Keeping the future would make a cycle, which would hold the batch's tokens in memory.
        self._agent.play(self._row.columns, self._key).add_done_callback(self._post_ending)
        self._listen()

    def close(self) -> None:
        self._agent.release(self._key, has_failed=self._episode.env_error is not None)
        with self._lock:
            self._is_closed = True
            self._ring()
        for call in [*self._posted, *self._unanswered]:
            call.answer.set_exception(api.wrong_key())

    def _post(self, asked: api.ChatRequest) -> Future[list[api.Choice]]:
        with self._lock:
            if self._is_closed:
                raise api.wrong_key()
            self._posted.append(call := _Call(asked))
            self._ring()
        return call.answer

    def _post_ending(self, ending: Future[Ending]) -> None:
        self._ending = ending.result()
        self._ring()

    def _ring(self) -> None:
        with self._lock:
            if not self._bell.done():
                self._bell.set_result(None)

    def _listen(self) -> None:
        """The time that the engine takes is not the agent's."""
        if self._unanswered:
            self._stage.watch(self._bell, self._attend)
        else:
            self._stage.wait_for(self._bell, self._attend, self._rules.env_timeout_s)

    def _attend(self, bell: Future[Any] | None) -> None:
        if self._is_closed:
            return
        if bell is None:
            limit = f"env_timeout_s ({self._rules.env_timeout_s} s)"
            self._give_up(f"The agent neither got a reply nor returned within {limit}.", "timeout")
            return
        with self._lock:
            posted, self._posted, self._bell = self._posted, [], Future()
        self._unanswered += posted
        if self._ending:
            self._end(self._ending)
            return
        for call in posted:
            self._refusals_in_a_row = 0 if self._take(call) else self._refusals_in_a_row + 1
            if self._refusals_in_a_row > MAX_REFUSALS:
                self._give_up(f"The agent went on after {MAX_REFUSALS} refusals in a row.")
                return
        self._listen()

    def _take(self, call: _Call) -> bool:
        longest = self._rules.limits.max_response_tokens
        ignored = call.asked.ignored(vars(self._stage.sampling), longest)
        if ignored and not self._agent.notes:
            self._agent.notes.append(
                f"The agent asks for its own {', '.join(ignored)}, but the config decides sampling."
            )
        try:
            call.exchanges = self._turns.accept(call.asked)
        except api.ApiError as refusal:
            self._unanswered.remove(call)
            call.answer.set_exception(refusal)
            return False
        for exchange in call.exchanges:
            self._stage.generate(exchange.turn.request, lambda: self._answer(call))
        return True

    def _answer(self, call: _Call) -> None:
        """A reply that comes after the episode's end had no part in it, and is dropped."""
        is_whole = all(exchange.turn.request.finished for exchange in call.exchanges)
        if is_whole and call in self._unanswered and not self._is_closed:
            choices = list(map(self._turns.record, call.exchanges))
            self._unanswered.remove(call)
            call.answer.set_result(choices)
            self._listen()

    def _give_up(self, problem: str, reason: FinishReason = "error") -> None:
        """The agent has not raised, so it may have swallowed the cause."""
        refusal = self._agent.endpoint.last_refusal(self._key)
        self._fail(f"{problem} The last refusal: {refusal}" if refusal else problem, reason)

    def _fail(self, error: str, reason: FinishReason = "error") -> None:
        self._episode.finish_reason, self._episode.env_error = reason, error
        self.close()
        self._on_end(None, None)

    def _end(self, ending: Ending) -> None:
        episode, last = self._episode, self._turns.last
        if ending.breaks_contract:
            raise EnvError(ending.error)
        if ending.error:
            self._fail(ending.error)
            return
        if last is None:
            self._give_up("The agent got no reply from the model at base_url.")
            return
        episode.turn_rewards = [0.0] * len(episode.turn_lengths)
        if self._turns.cut_off_by or not last.request.stopped:
            episode.finish_reason = self._turns.cut_off_by or "length"
        submission = None
        if isinstance(ending.value, float):
            episode.turn_rewards[-1] = ending.value
        elif self._rules.grader:
            submission = self._submission(ending.value, last.text, last.kept_ids)
        elif self._rules.needs_score:
            raise EnvError(
                "The agent returned no number, and no reward grades its text. Set reward."
            )
        self.close()
        self._on_end(submission, None)

    def _submission(self, returned: str | None, last_reply: str, last_ids: list[int]) -> Submission:
        episode, text, content = self._episode, returned, None
        if returned is None:
            text, content = last_reply, episode.parsed_replies[-1].content
            if self._rules.strip_special_tokens and last_ids:
                text = self._rules.chat.plain_text(last_ids)
                for token in self._rules.chat.special_tokens_in(last_ids):
                    content = content.replace(token, "")
        return Submission(
            self._row,
            prompt=episode.messages[: episode.num_prompt_messages],
            completion=[{"role": "assistant", "content": text}],
            completion_ids=episode.sampled_ids,
            final_content=content,
            turn_rewards=episode.turn_rewards,
        )
