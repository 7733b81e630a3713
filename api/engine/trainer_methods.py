"""The methods of `LLM` with which a trainer shares its device with the engine, and changes weights between tokens."""

from logitrt.api.engine.handle import EngineHandle


class TrainerMethods:
    """Each returns once it has taken effect, and repeating one does no harm."""

    _engine: EngineHandle

    def sleep(self, level: int = 1, mode: str = "wait") -> None:
        """Frees the device's memory. Until `wake_up`, a new request raises `EngineError`.

        Args:
            level: 1 frees the K/V cache and moves the weights to host memory. 2 drops the weights too, and then
                no request is answered until `update_weights` has written them all, before or after `wake_up`.
            mode: What becomes of the requests under way, as for `pause`. Those that are kept go on after `wake_up`.
        """
        self._engine.control.sleep(level, mode).result()

    def wake_up(self) -> None:
        """Takes back the memory that `sleep` freed. If there is too little, raises `EngineError` and stays asleep."""
        self._engine.control.wake_up().result()

    def pause(self, mode: str = "keep", clear_cache: bool = False) -> None:
        """Runs no more steps until `resume`. New requests wait, and `update_weights` applies at once.

        Args:
            mode: "keep" stops generation between two tokens, and lets only scoring calls finish. "wait" lets every
                request finish, unless the engine is paused or asleep already. "abort" cancels them all.
            clear_cache: Also does what `reset_prefix_cache` does. New weights empty the cache in any case.
        """
        self._engine.control.pause(mode, clear_cache).result()

    def resume(self) -> None:
        """Ends a pause."""
        self._engine.control.resume().result()

    def reset_prefix_cache(self) -> bool:
        """Forgets all cached K/V, logprobs and image features. Requests under way compute theirs again.

        Returns True, which in vLLM says that the cache was emptied.
        """
        self._engine.control.reset_prefix_cache().result()
        return True

    @property
    def is_sleeping(self) -> bool:
        return self._engine.control.is_sleeping

    @property
    def is_paused(self) -> bool:
        return self._engine.control.is_paused
