"""Between a way in and the engine: prompts to jobs, and tokens back to text. `frontend.Frontend` is the door."""
