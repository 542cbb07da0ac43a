// Reports to `cachelane hook event`, and carries out the answer. It decides nothing.
import { COMMAND, EVENT } from './command.js'

const START_MS = 5000
const EVENT_MS = 3000
const SETTINGS = ['promptCacheTtl', 'autoCompactWindow', 'autoCompactEnabled', 'modelSettings']

let queue = Promise.resolve()
let session, interactive, timer, instructions
let route // the base URL that we set, and the one that it stands in for
let hasLapsed = false
let isAnnounced = false
let deferred = []
let tasks = []
let requests = 0
const changed = new Set()

// Claude Code wants each variable's name spelled out.
function setVariable($, name, value) {
  switch (name) {
    case 'ANTHROPIC_BASE_URL': return $.env.set('ANTHROPIC_BASE_URL', value)
    case 'NO_PROXY': return $.env.set('NO_PROXY', value)
    case 'ENABLE_TOOL_SEARCH': return $.env.set('ENABLE_TOOL_SEARCH', value)
    case 'CLAUDE_CODE_GATEWAY_HINT_HEADERS': return $.env.set('CLAUDE_CODE_GATEWAY_HINT_HEADERS', value)
    case 'CLAUDE_CODE_PROPAGATE_TRACEPARENT': return $.env.set('CLAUDE_CODE_PROPAGATE_TRACEPARENT', value)
    case 'CLAUDE_CODE_ENABLE_FINE_GRAINED_TOOL_STREAMING':
      return $.env.set('CLAUDE_CODE_ENABLE_FINE_GRAINED_TOOL_STREAMING', value)
    case 'CLAUDE_CODE_PROMPT_CACHE_TTL': return $.env.set('CLAUDE_CODE_PROMPT_CACHE_TTL', value)
    case 'CLAUDE_CODE_AUTO_COMPACT_WINDOW': return $.env.set('CLAUDE_CODE_AUTO_COMPACT_WINDOW', value)
  }
}

// Puts the client back as it would be without us. A base URL that was changed since is no longer ours to restore.
async function stepAside($) {
  timer?.cancel()
  hasLapsed = true
  for (const name of ['CLAUDE_CODE_PROMPT_CACHE_TTL', 'CLAUDE_CODE_AUTO_COMPACT_WINDOW']) {
    if (changed.delete(name)) await setVariable($, name, undefined)
  }
  if (route && route.ours === (await $.env.get('ANTHROPIC_BASE_URL'))) await setVariable($, 'ANTHROPIC_BASE_URL', route.before)
  route = undefined
}

async function obey($, answer, asked) {
  for (const [name, value] of Object.entries(answer.env ?? {})) {
    const isBaseUrl = name === 'ANTHROPIC_BASE_URL'
    const now = await $.env.get('ANTHROPIC_BASE_URL')
    if (isBaseUrl && now !== asked) break // the answer is about another upstream
    if ((await setVariable($, name, value ?? undefined))?.deny) break // the base URL comes last, and needs the others
    changed.add(name)
    if (isBaseUrl) route = answer.routed ? { ours: value, before: route && route.ours === now ? route.before : now } : undefined
  }
  if (answer.step_aside) await stepAside($)
  deferred = answer.defer ?? deferred
  instructions = answer.summary_instructions ?? instructions
  if (answer.notice && !answer.do) $.ui.log(answer.notice)
  if ('wake_at' in answer) {
    timer?.cancel()
    const wait = answer.wake_at * 1000 - (await $.clock.now())
    if (answer.wake_at) timer = $.clock.after(Math.max(0, wait), () => wake($).catch(() => {}))
  }
}

// Events go out one at a time, in order. `facts` is called when its turn comes.
function tell($, event, facts = () => ({})) {
  const at = $.clock.now()
  queue = queue.then(async () => {
    const known = { event, at: (await at) / 1000, session_id: session, cwd: await $.session.root() }
    const stdin = JSON.stringify({ ...known, ...(await facts()) })
    const asked = await $.env.get('ANTHROPIC_BASE_URL')
    const ran = await $.process.run([...COMMAND, ...EVENT], { stdin, timeoutMs: event === 'start' ? START_MS : EVENT_MS })
    const answer = JSON.parse(ran.stdout)
    await obey($, answer, asked)
    return answer
  }).catch(() => stepAside($).catch(() => {}).then(() => ({})))
  return queue
}

function replied($, role, model, usage, more = {}) {
  const told = tell($, 'reply', async () => {
    const { rateLimits, promptCache } = await $.session.usage()
    const agent_type = more.agent && (await $.agent.list()).find(agent => agent.id === more.agent)?.type
    return { role, model, usage, agent_type, limits: rateLimits, ttl: role === 'main' ? promptCache?.ttl : null, ...more }
  })
  $.session.waitUntil(told)
}

async function login($) {
  return { interactive, has_helper: !!(await $.settings.read()).apiKeyHelper }
}

// After a lapse the session is announced `again`, and its tools stay as they are.
async function start($, again = false) {
  await queue
  await stepAside($)
  hasLapsed = false
  session = await $.session.id()
  await tell($, 'start', async () => {
    const all = await $.settings.read()
    return {
      ...(await login($)),
      model: await $.session.model(),
      resumed: again || (await $.session.turns()) > 0,
      transcript: (await $.session.info()).transcriptPath,
      tools: again && !deferred.length ? {} : Object.fromEntries((await $.tool.list()).map(tool => [tool.name, 0])),
      settings: Object.fromEntries(SETTINGS.map(key => [key, all[key]])),
    }
  })
}

async function announcePrompt($) {
  if (session !== (await $.session.id())) await start($) // after /clear or a resume
  else if (hasLapsed) start($, true).catch(() => {})
  const told = tell($, 'prompt', () => login($))
  if (route) await told // a proxy that has died is revived, or left, before the request
}

async function surroundings($) {
  const running = tasks.filter(task => task.status === 'running')
  return {
    busy: requests > 0,
    draft: (await $.prompt.read()).text !== '',
    shells: running.some(task => task.type === 'shell'),
    awaited: running.some(task => task.type !== 'shell') || (await $.agent.list()).some(a => a.status === 'running'),
    asking: (await $.session.info()).state?.status === 'waiting',
  }
}

async function wake($) {
  const order = await tell($, 'wake', () => surroundings($))
  const [model, began_at] = [await $.session.model(), (await $.clock.now()) / 1000]
  if (order.do === 'ping') {
    const { usage } = await $.model.fork({ prompt: order.prompt })
    if (usage) replied($, 'ping', model, usage, { began_at })
  } else if (order.do === 'compact' && (await $.prompt.read()).text === '') {
    const done = await $.session.compact({ instructions: order.prompt })
    if (done.skip) return
    replied($, 'compaction', model, done.usage, { began_at })
    if (order.notice) $.ui.log(order.notice)
  }
}

export function register(on) {
  on('session.start', async ($, e, next) => {
    interactive = e.isInteractive
    await $.command.register({ name: 'cachelane', description: 'What CacheLane does here, and your limits', immediate: true })
    await start($)
    return next(e)
  })
  on('classic.UserPromptSubmit', async ($, e, next) => {
    isAnnounced = !!route // ahead of our own hook, which stops a prompt whose route leads to another program
    if (isAnnounced) await announcePrompt($)
    return next(e)
  })
  on('turn.start', async ($, e, next) => {
    if (e.agentId) return next(e)
    if (!isAnnounced) await announcePrompt($)
    isAnnounced = false
    return next(e)
  })
  on('turn.step', async function* ($, e, next) {
    const began_at = (await $.clock.now()) / 1000
    if (!e.agentId) requests++
    try {
      const step = yield* next(e)
      const more = { began_at, agent: e.agentId, calls: step.toolUses.map(use => use.name) }
      if (step.usage) replied($, e.agentId ? 'subagent' : 'main', e.model, step.usage, more)
      return step
    } finally {
      if (!e.agentId) requests--
    }
  })
  on('classic.Stop', ($, e, next) => {
    tasks = e.background_tasks ?? []
    return next(e)
  })
  on('turn.complete', ($, e, next) => {
    if (!e.agentId) tell($, 'rest', () => surroundings($))
    return next(e)
  })
  on('session.compact', async ($, e, next) => {
    const began_at = (await $.clock.now()) / 1000
    const done = await next(instructions ? { ...e, instructions: `${e.instructions ?? ''}\n${instructions}`.trim() } : e)
    if (done.usage && e.trigger !== 'precompute') {
      replied($, 'compaction', e.agentId ? '' : await $.session.model(), done.usage, { began_at, agent: e.agentId })
    }
    return done
  })
  on('tool.describe', async ($, e, next) => {
    const described = await next(e)
    return deferred.includes(e.tool) ? { ...described, isDeferred: true } : described
  })
  on('command.run', { command: 'cachelane' }, async $ => {
    const ran = await $.process.run([...COMMAND, 'status', '--limits']).catch(error => ({ stderr: String(error) }))
    return { text: (ran.stdout || ran.stderr).trim(), isTextDisplayOnly: true }
  })
  on('session.end', async ($, e, next) => {
    timer?.cancel()
    await tell($, 'end')
    return next(e)
  })
}
