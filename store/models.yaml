# USD per million tokens, from Anthropic's price list of January 2027. The cache rates and minimum prefix of the 5.6
# models are from third-party price lists. docs/configuration.md describes each field, and how to override it.
claude-fable-5-2:
  prices: {input: 8, output: 40, write_5m: 10, write_1h: 16, read: 0.2}
  min_prefix: 512
  checks_prefix: true
  takes_effort_per_message: true
claude-mythos-5-2:
  prices: {input: 8, output: 40, write_5m: 10, write_1h: 16, read: 0.2}
  min_prefix: 512
  checks_prefix: true
claude-opus-5-6:
  prices: {input: 4, output: 20, write_5m: 5, write_1h: 8, read: 0.2}
  min_prefix: 512
  checks_prefix: true
  takes_effort_per_message: true
claude-sonnet-5-6:
  prices: {input: 2, output: 10, write_5m: 2.5, write_1h: 4, read: 0.1}
  min_prefix: 512
  checks_prefix: true
  takes_effort_per_message: true
claude-haiku-5-5:
  prices: {input: 0.1, output: 0.5, write_5m: 0.125, write_1h: 0.2, read: 0.01}
  long_above: 100000
  long_prices: {input: 0.5, output: 2.5, write_5m: 0.625, write_1h: 1, read: 0.05}
  min_prefix: 512
  checks_prefix: true
  takes_effort_per_message: true
claude-fable-5-1:
  prices: {input: 10, output: 50, write_5m: 12.5, write_1h: 20, read: 0.25}
  min_prefix: 512
  checks_prefix: true
  takes_effort_per_message: true
claude-mythos-5-1:
  prices: {input: 10, output: 50, write_5m: 12.5, write_1h: 20, read: 0.25}
  min_prefix: 512
  checks_prefix: true
claude-opus-5-5:
  prices: {input: 4, output: 20, write_5m: 5, write_1h: 8, read: 0.2}
  min_prefix: 512
  checks_prefix: true
  takes_effort_per_message: true
claude-sonnet-5-5:
  prices: {input: 2, output: 10, write_5m: 2.5, write_1h: 4, read: 0.1}
  earlier_until: 2026-10-12
  earlier_prices: {input: 2, output: 10, write_5m: 2.5, write_1h: 4, read: 0.2}
  min_prefix: 512
  checks_prefix: true
  takes_effort_per_message: true
claude-fable-5:
  prices: {input: 10, output: 50, write_5m: 12.5, write_1h: 20, read: 1}
  min_prefix: 512
  checks_prefix: false
claude-mythos-5:
  prices: {input: 10, output: 50, write_5m: 12.5, write_1h: 20, read: 1}
  min_prefix: 512
  checks_prefix: false
claude-opus-5:
  prices: {input: 5, output: 25, write_5m: 6.25, write_1h: 10, read: 0.5}
  min_prefix: 512
  checks_prefix: false
claude-sonnet-5:
  prices: {input: 2, output: 10, write_5m: 2.5, write_1h: 4, read: 0.2}
  min_prefix: 1024
  checks_prefix: false
claude-opus-4-8:
  prices: {input: 5, output: 25, write_5m: 6.25, write_1h: 10, read: 0.5}
  min_prefix: 1024
  checks_prefix: false
claude-opus-4-7:
  context: 200000
  compacts_at: 167000
  fast_multiplier: 6
  prices: {input: 5, output: 25, write_5m: 6.25, write_1h: 10, read: 0.5}
  min_prefix: 2048
  checks_prefix: false
claude-opus-4-6:
  context: 200000
  compacts_at: 167000
  fast_multiplier: 6
  prices: {input: 5, output: 25, write_5m: 6.25, write_1h: 10, read: 0.5}
  min_prefix: 4096
  checks_prefix: false
  chars_per_token: 3.4
claude-opus-4-5:
  context: 200000
  compacts_at: 167000
  prices: {input: 5, output: 25, write_5m: 6.25, write_1h: 10, read: 0.5}
  min_prefix: 4096
  checks_prefix: false
  chars_per_token: 3.4
  us_multiplier: 1
claude-sonnet-4-6:
  context: 200000
  compacts_at: 167000
  prices: {input: 3, output: 15, write_5m: 3.75, write_1h: 6, read: 0.3}
  min_prefix: 1024
  checks_prefix: false
  chars_per_token: 3.4
claude-sonnet-4-5:
  long_above: 200000
  long_prices: {input: 6, output: 22.5, write_5m: 7.5, write_1h: 12, read: 0.6}
  context: 200000
  compacts_at: 167000
  prices: {input: 3, output: 15, write_5m: 3.75, write_1h: 6, read: 0.3}
  min_prefix: 1024
  checks_prefix: false
  chars_per_token: 3.4
  keeps_thinking: false
  us_multiplier: 1
claude-haiku-4-5:
  context: 200000
  compacts_at: 167000
  prices: {input: 1, output: 5, write_5m: 1.25, write_1h: 2, read: 0.1}
  min_prefix: 4096
  checks_prefix: false
  chars_per_token: 3.4
  keeps_thinking: false
  us_multiplier: 1
claude-opus-4-1: &retired
  prices: {input: 15, output: 75, write_5m: 18.75, write_1h: 30, read: 1.5}
  context: 200000
  compacts_at: 167000
  checks_prefix: false
  chars_per_token: 3.4
  keeps_thinking: false
  us_multiplier: 1
  regional_multiplier: 1
claude-opus-4: *retired
claude-3-opus: *retired
claude-3-7-sonnet: &retired-sonnet
  <<: *retired
  prices: {input: 3, output: 15, write_5m: 3.75, write_1h: 6, read: 0.3}
claude-3-5-sonnet: *retired-sonnet
claude-sonnet-4:
  <<: *retired-sonnet
  long_above: 200000
  long_prices: {input: 6, output: 22.5, write_5m: 7.5, write_1h: 12, read: 0.6}
claude-3-5-haiku:
  <<: *retired
  prices: {input: 0.8, output: 4, write_5m: 1, write_1h: 1.6, read: 0.08}
  min_prefix: 2048
claude-3-haiku:
  <<: *retired
  prices: {input: 0.25, output: 1.25, write_5m: 0.3, write_1h: 0.5, read: 0.03}
  min_prefix: 2048
