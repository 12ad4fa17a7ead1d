"""Three real OpenEnv servers under one port, one for each way to act. It runs in .venv-openenv."""

import sys

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import (
    Action,
    CallToolAction,
    CallToolObservation,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_app,
)
from pydantic import Field


class Guess(Action):
    number: int = Field(description="A digit.")


class Move(Action):
    """Go somewhere."""

    x: int
    y: int


class Said(Observation):
    text: str


class Place(Observation):
    x: int
    y: int


class Game:
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()


class Guessing(Game, Environment):
    def reset(self, seed=None, secret=7):
        self.secret = secret
        return Said(text=f"Game {seed}.", metadata={"secret": secret})

    def step(self, action):
        if action.number == self.secret:
            return Said(text="Yes.", reward=1, done=True)
        return Said(text="No.", reward=-0.25)


class Walking(Game, Environment):
    def reset(self, **_):
        return Place(x=0, y=0)

    def step(self, action):
        if action.x < 0:
            raise ValueError("That is a wall.")
        return Place(x=action.x, y=action.y, reward=action.x, done=action.y == 9)


class Shop(Game, MCPEnvironment):
    def __init__(self):
        tools, self.bought = FastMCP("shop"), 0

        @tools.tool
        def buy(count: int) -> str:
            """Buy apples."""
            self.bought += count
            return f"{self.bought} apples"

        super().__init__(tools)

    def reset(self, **_):
        return Observation(metadata={"task": "Buy 3 apples."})

    async def step_async(self, action):
        observation = await super().step_async(action)
        observation.reward = observation.done = self.bought == 3
        return observation

    def _step_impl(self, action, **_):
        raise NotImplementedError


app = FastAPI()
app.mount("/guess", create_app(Guessing, Guess, Said, max_concurrent_envs=3))
app.mount("/walk", create_app(Walking, Move, Place))
app.mount("/shop", create_app(Shop, CallToolAction, CallToolObservation, max_concurrent_envs=8))
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
