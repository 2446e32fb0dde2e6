"""An endpoint through which an agent that is written for OpenAI's or Anthropic's API plays an episode."""
