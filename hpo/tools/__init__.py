"""Tools that a model can call: plain functions, or classes with verl's interface."""

from hpo.tools.base_tool import BaseTool
from hpo.tools.calls import ToolError
from hpo.tools.functions import function_tool
from hpo.tools.schemas import OpenAIFunctionToolSchema, ToolResponse

__all__ = ["BaseTool", "OpenAIFunctionToolSchema", "ToolError", "ToolResponse", "function_tool"]
