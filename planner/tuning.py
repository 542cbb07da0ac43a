"""Every tuned number, with its unit and its reason. docs/benchmarks.md says how they were chosen and checked."""

from cachelane.core.prompt import FIVE_MINUTES, ONE_HOUR

# Spending

# Times plain Claude Code's bill. The promise is 1.10, and the rest is room for errors of estimate.
SPENDING_CAP = 1.085
# Pings. Sub-agents' pings must leave room for this many of the main thread, which is worth more than any of them.
PINGS_RESERVED = 3

# Pauses

# Seconds before expiry that a ping goes out: room for a timeout and one retry.
PING_LEAD = {FIVE_MINUTES: 35, ONE_HOUR: 120}
# Seconds. With both hands, the plugin is woken this much earlier, so that no ping is paid just before a compaction.
PLUGIN_HEAD_START = 10
# Seconds that a ping may need to reach the API.
PING_TRAVEL = 2
# Seconds. Nothing is pinged, or held in memory, for longer.
HORIZON = 6 * ONE_HOUR
# Pings in a row that are priced. The best run is seldom longer, and the choice is made again after each ping.
PING_RUNS = 1, 2, 4, 8, 16
# Output tokens of a ping that forks the conversation: a short answer, with a little thinking.
FORK_OUTPUT = 100
# Times its planned price. A ping that costs more has bought output, which a gateway may do with any `max_tokens`.
PING_OVERRUN = 1.25
# Seconds by which a wake-up may come before its time.
EARLY_WAKE = 25
# Times a reply's output tokens: the most that the client's own estimate of that reply may add to its size.
REPLY_ESTIMATE = 4
# Uncached input tokens that the 1-hour setting must have been worth before it is mentioned.
LONG_TIER_ADVICE = 50_000
# Before any history a wait is log-logistic: its median in seconds, its shape, and the share that passes the horizon.
WAIT_FOR_USER = 150, 0.8, 0.15
WAIT_FOR_TOOL = 6, 1.1, 0.002
WAIT_FOR_DELEGATE = 120, 1.3, 0.01
# Returns. The weight of those curves in each span of idle time, against the user's own history.
PRIOR_RETURNS = 2
# Of the waits that pass the horizon, the share that ends after all, and the weight of that guess in waits.
LATE_RETURNS = 0.4
PRIOR_LATE_WAITS = 8
# Pauses that outlast the 5-minute cache in this many requests of a main thread: seconds, and how many.
PRIOR_REQUESTS = 40
PRIOR_PAUSES = ((600, 1.0), (1800, 0.4), (7200, 0.4))
# Requests. Older history counts for half, so that new habits win.
MEMORY = 20_000

# The rest of a session

# Requests. A thread that has gone on for long tends to go on for longer, and a sub-agent half as long.
REMAINING_BASE = 30
REMAINING_PER_REQUEST = 0.6
SUB_AGENT_SHARE = 0.5
# Tokens that a request adds to the conversation, on average.
GROWTH = 1500

# Compaction

# Tokens. Claude Code's own idle compaction starts here, and summarising less would change how people work.
SMALLEST_COMPACTION = 200_000
# Share of a context. We ask for a summary only if a prune would leave more than this.
HARDLY_PRUNABLE = 0.8
# Tokens of the user's prompts that follow a summary word for word.
PROMPTS_AFTER_SUMMARY = 30_000
# Tokens. The smallest window that is chosen: the one that every model had before the 1M context.
SMALLEST_WINDOW = 200_000
# Tokens: what the model writes for a summary, and what the summary and the restored files add to a new context.
SUMMARY_OUTPUT = 8000
SUMMARY_CONTEXT = 15_000
# Tokens: the tools and system prompt, which a compaction leaves cached, and the most that a new context opens with.
HEAD = 16_000
LARGEST_OPENING = 55_000
# Round trips that the model makes after a compaction for what it has lost, and the tokens that they bring back in all.
REREADS = 1.6
REREAD_TOKENS = 8000
# Times as many are feared of a compaction in the middle of a piece of work.
MID_TURN_FACTOR = 8
# Output tokens of such a round trip.
REREAD_OUTPUT = 200
# Cache reads. A lost detail also costs the user's time and the model's attention, and each round trip is priced so.
REREAD_AVERSION = 500_000
# Times the price of a summary's reported usage. If the client counted more than this, there were retries.
UNREPORTED_RETRY = 1.05
# Claude Code itself compacts a 1-hour cache after this many idle seconds, from this many tokens up.
IDLE_COMPACTION_SECONDS = 54 * 60
IDLE_COMPACTION_TOKENS = 200_000

# Pruning the client's own history

# Tokens. A smaller prune is not worth the model's lost thinking.
SMALLEST_PRUNE = 10_000
# Requests. Claude Code ends a turn in which it has compacted three times, each within three requests of the last.
REQUESTS_BETWEEN_PRUNES = 5
# Share of a context. If a prune leaves no more than this, it takes the place of a summary.
ENOUGH_FREED = 0.6
# Times the tokens freed. Once a context has grown by this much, they would have gone in a later prune anyway.
PRUNE_HORIZON = 0.5
# Requests through which a call that is kept is carried, until the next prune.
KEPT_FOR = 15
# Refetches that a prune in the middle of a piece of work is priced at besides, for the thinking that it takes.
MID_TURN_REFETCHES = 1.5
# Tokens. A longer remark between calls is a finding, and stays.
LONGEST_REMARK = 400
# Characters of the listing that name the pruned calls, and the names that the model used in them.
LISTED_CALLS = 3000
LISTED_NAMES = 6000
# Characters of a command that stand for it there.
LISTED_COMMAND = 80
# Until the rows are seen: tokens before the first reply, tokens of calls that stay, the share of the rest that is
# words, and the refetches that follow.
TYPICAL_OPENING = 25_000
TYPICAL_KEPT = 8000
UNPRUNABLE_SHARE = 0.05
TYPICAL_REFETCHES = 0.3
# The chance that 1,000 tokens of a file that the model has just made are needed again: new files get revised.
WRITE_RISK = 0.3

# Pruning through the proxy, and what both ways share

# Tokens. A smaller batch is not worth a change to the prefix.
SMALLEST_BATCH = 2000
# Tokens of the note that takes a result's place.
STUB_TOKENS = 70
# Characters at the start of a result in which the client says that the user answered.
ANSWER_OPENING = 500
# Characters. A longer result of Read is a file's text, and not the client's note that the file is unchanged.
LONGEST_UNCHANGED_NOTE = 1000
# Tokens kept free below the model's context, so that the unpruned history can still be sent and compacted.
CONTEXT_MARGIN = 8000
# The chance that a fresh result of 1,000 tokens is needed again: code that was read gets edited, logs seldom do.
READ_RISK = 0.13
OTHER_RISK = 0.02
# The tokens that those chances are given for. They grow with the square root of a result's size.
RISK_TOKENS = 1000
# Turns over which that chance fades while the file is left alone.
FADING_TURNS = 35
# Times the usual idle turns that a result must wait once it has been expanded.
EXPANDED_PATIENCE = 5
# Refetches per request above which pruning grows shy, and the weight of that start in requests.
REFETCH_TARGET = 0.006
PRIOR_REFETCH_REQUESTS = 1000
# The power by which the price of a refetch rises with their rate, above that target.
SHYNESS = 4
# Characters. A shorter word or line turns up in too many results to show which one a reply has used.
SHORTEST_NAME = 8
SHORTEST_TRACED_LINE = 20
# Lines of an edit that are traced back to the result that holds them.
LINES_TRACED = 6
# Share of the prompt. A first edit that removes this much is tried even where the cap could not pay for its failure.
BOLD_FIRST_EDIT = 0.5

# Shrinking

# Characters. Below this, a note costs more attention than it saves.
LEAST_SAVING = 120
# Characters. A longer output is left alone, since searching it would hold up the request.
LONGEST_SHRUNK = 1 << 20
# Lines. A shorter run is not looked for in earlier results.
SHORTEST_REPEAT = 6
# Times the length of its note that a repeated run must have, to be replaced by it.
REPEAT_OVER_NOTE = 1.5
# The same for a run of identical lines.
IDENTICAL_OVER_NOTE = 2

# Judging sizes

# Share of the last prompt. One that is as large carries the same conversation, and a read that is as large is a hit.
SAME_CONVERSATION = 0.9
# Share of the last prompt. A smaller one was cleared or rewound.
FRESH_START = 0.6
# Tokens by which two counts of one prefix may differ: a cache's smallest entry.
SIZE_SLACK = 1024
# Share of a predicted read that must come true. The last request's size is known, and any other prefix is an estimate.
KNOWN_PREFIX_READ = 0.9
ESTIMATED_PREFIX_READ = 0.6
# Reported tokens for each estimated one. Outside these, something other than text has grown.
LEAST_TEXT_SCALE = 0.5
MOST_TEXT_SCALE = 2
# Tokens of new text whose measure counts as much as all the earlier ones.
TRUSTED_TEXT = 10_000
# Tokens by which a prompt can pass the window before the client notices.
WINDOW_OVERSHOOT = 10_000
# Share of the client's threshold. A compaction from this size up was forced, and not asked for.
NEARLY_FULL = 0.9
# Tokens of our MCP tools' definitions, which the plugin cannot see.
OWN_TOOL_TOKENS = 300

# Marking for callers that set no markers

# The chance that a prefix comes again: before any history, and once it has come twice.
FIRST_PREFIX_REUSE = 0.5
REPEATED_PREFIX_REUSE = 0.9
# Requests' worth of the cap that the first such call gets, or no first write could ever be afforded.
FIRST_WRITE_GRACE = 3
# Seconds. A reply that has not ended by then no longer holds back other writes.
LONGEST_REPLY = 600

# Deferring

# The share of sessions that call a rare tool, before any history, and the weight of that guess in sessions.
RARE_TOOL_SHARE = 0.05
PRIOR_SESSIONS = 4
# Tokens in the context when such a tool is first wanted, which the search for it must read.
CONTEXT_AT_SEARCH = 100_000

# Pace

# The share of the quota that each step is expected to spare, from other people's measurements. A wrong guess is put
# right by the next forecast. Suggestions and recaps: of all. The small model: of those sub-agents' use. One level of
# effort: of the main thread's output.
QUIET_RELIEF = 0.03
READER_RELIEF = 0.9
EFFORT_RELIEF = 0.3
# Output's share of the quota, before any history.
USUAL_OUTPUT_SHARE = 0.3
# Percent used, below which a forecast is mostly chance.
PACE_FROM_PERCENT = 15
# A step is lifted once the window would end below this percent without it, but not within this share of the window's
# length of the last change, unless it would end below the lower figure.
PACE_LIFTS_AT_PERCENT = 90
PACE_DWELL = 0.1
PACE_LIFTS_AT_ONCE_PERCENT = 60
# Points by which a meter must fall to count as reset.
RESET_DROP = 5

# Standing down

# Seconds before a ping that failed in passing is tried again.
PING_RETRY = 2
# Doubtful signs in a row, such as a miss or a server's error. The API may drop any entry early, so one proves nothing.
STRIKES = 3
# Seconds: the first stand-down, which doubles with each failed try, and the longest.
FIRST_REST = 24 * ONE_HOUR
LONGEST_REST = 14 * 24 * ONE_HOUR
