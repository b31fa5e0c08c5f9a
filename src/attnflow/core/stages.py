"""The stages of a run, any of which can be the one that limits its speed."""

from enum import StrEnum


class Stage(StrEnum):
    READING = "reading"
    MODEL = "model"
    SOLVER = "solver"
    DATABASE = "database"
