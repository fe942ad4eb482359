"""What `rllib-llm explain` says, from the files of a run alone."""
