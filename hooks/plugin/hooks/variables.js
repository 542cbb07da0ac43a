// The variables that we set in the client's process, and the way back.
//
// A value outlives this module, and every child inherits it. So the way back is a variable too: a reloaded mod, or the
// mod of a Claude Code that was started from this one, finds it there and puts everything back.

export const refused = new Set()

// Claude Code wants each variable's name spelled out.
function read($, name) {
  switch (name) {
    case 'CLAUDE_CODE_PROMPT_CACHE_TTL': return $.env.get('CLAUDE_CODE_PROMPT_CACHE_TTL')
    case 'CLAUDE_CODE_AUTO_COMPACT_WINDOW': return $.env.get('CLAUDE_CODE_AUTO_COMPACT_WINDOW')
    case 'CLAUDE_AUTOCOMPACT_PCT_OVERRIDE': return $.env.get('CLAUDE_AUTOCOMPACT_PCT_OVERRIDE')
    case 'CLAUDE_CODE_DISABLE_1M_CONTEXT': return $.env.get('CLAUDE_CODE_DISABLE_1M_CONTEXT')
    case 'ENABLE_PROMPT_CACHING_1H': return $.env.get('ENABLE_PROMPT_CACHING_1H')
    case 'FORCE_PROMPT_CACHING_5M': return $.env.get('FORCE_PROMPT_CACHING_5M')
  }
}

const REPORTED = [
  'CLAUDE_CODE_PROMPT_CACHE_TTL',
  'CLAUDE_CODE_AUTO_COMPACT_WINDOW',
  'CLAUDE_AUTOCOMPACT_PCT_OVERRIDE',
  'CLAUDE_CODE_DISABLE_1M_CONTEXT',
  'ENABLE_PROMPT_CACHING_1H',
  'FORCE_PROMPT_CACHING_5M',
]

function write($, name, value) {
  switch (name) {
    case 'CACHELANE_HELD': return $.env.set('CACHELANE_HELD', value)
    case 'CLAUDE_CODE_PROMPT_CACHE_TTL': return $.env.set('CLAUDE_CODE_PROMPT_CACHE_TTL', value)
    case 'CLAUDE_CODE_AUTO_COMPACT_WINDOW': return $.env.set('CLAUDE_CODE_AUTO_COMPACT_WINDOW', value)
    case 'CLAUDE_AUTOCOMPACT_PCT_OVERRIDE': return $.env.set('CLAUDE_AUTOCOMPACT_PCT_OVERRIDE', value)
  }
  return { deny: 'unknown' }
}

// A refusal costs that one variable, and is reported with the next event.
async function tryToWrite($, name, value) {
  try {
    if (!(await write($, name, value))?.deny) return true
  } catch {}
  refused.add(name)
  return false
}

// Each variable that still has our value, with that value and the one before it.
async function held($) {
  const noted = JSON.parse((await $.env.get('CACHELANE_HELD')) || '{}')
  const found = {}
  for (const [name, values] of Object.entries(noted)) {
    if ((await read($, name)) === values.ours) found[name] = values
  }
  return found
}

function note($, variables) {
  return tryToWrite($, 'CACHELANE_HELD', Object.keys(variables).length ? JSON.stringify(variables) : undefined)
}

let changes = Promise.resolve()

function inTurn(change) {
  changes = changes.then(change).catch(() => false)
  return changes
}

export function hold($, name, value) {
  return inTurn(async () => {
    const ours = await held($)
    const before = name in ours ? ours[name].before : await read($, name)
    return (await note($, { ...ours, [name]: { ours: value, before } })) && tryToWrite($, name, value)
  })
}

// With no name, all of them. A value that somebody has changed since is no longer ours to put back.
export function release($, only) {
  return inTurn(async () => {
    if (!(await $.env.get('CACHELANE_HELD'))) return
    const ours = await held($)
    for (const name of Object.keys(ours).filter(name => !only || name === only)) {
      await tryToWrite($, name, ours[name].before)
      delete ours[name]
    }
    await note($, ours)
  })
}

// The user's own values, and the names that we hold.
export function describe($) {
  return inTurn(async () => {
    const ours = await held($)
    const values = await Promise.all(REPORTED.map(name => (name in ours ? ours[name].before : read($, name))))
    return { variables: Object.fromEntries(REPORTED.map((name, at) => [name, values[at]])), held: Object.keys(ours) }
  })
}
