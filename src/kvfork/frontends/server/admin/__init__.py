"""The routes that trainers drive the engine with. They exist only if the operator asks."""
