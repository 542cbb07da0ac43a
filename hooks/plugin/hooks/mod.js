// Reports to `cachelane hook event`, and carries out the answers. It decides nothing.
import { RECALL, aboutReply, attempt, heard, setup } from './client.js'
import { COMMAND } from './command.js'
import { checkPrune, onCompact, onCompactFailure, onPreCompact } from './compaction.js'
import { seconds, send, showHistory, standing, stepAside, tell } from './link.js'
import { recollect, remember } from './memory.js'
import { noteCommands, storeResult } from './output.js'
import { RECAP, atPace, onAgentOffer, onRecapCommand, onRecapRequest, onSpawn, onSuggestion } from './pace.js'
import { armIfOrdered, disarm, forgetCalls, noteCalls, notePastTheEcho, noteResults } from './pruning.js'
import { DRAWN, expectNoMoreCopies, noteRow, onRender, onRewind } from './screen.js'

const CHANGES_THE_CACHE = /^(effort|fast|login|logout|output-style)$/
const SHELL_OUTPUT = /^<bash-stdout>/
let isInTurn = false
let isSubmitted = false // a prompt is on its way in, and will begin a turn
let isAnnounced = false // the prompt that begins the next turn
const rewritten = new Set() // threads whose rows are being stored again, after a compaction

async function start($) {
  await stepAside($)
  standing.session = await $.session.id()
  await tell($, 'start', async () => ({
    resumed: (await $.session.turns()) > 0,
    tools: Object.fromEntries((await $.tool.list()).map(({ name }) => [name, 0])),
  }))
}

function hearClassic($, e, next) {
  heard.classicHooks = true
  heard.transcript = e.transcript_path
  return next(e)
}

async function announcePrompt($) {
  if (isAnnounced) return
  isAnnounced = true
  if (standing.session !== (await $.session.id())) await start($) // after /clear or a resume
  await tell($, 'prompt', () => ({ chose_effort: heard.choseEffort }))
  heard.choseEffort = false
  heard.cold = undefined
  await armIfOrdered($, '')
}

// The model also answers the output of a command that the user ran with `!`.
function beginsATurn({ door, message }) {
  if (door === 'prompt' && isSubmitted) return true
  return !isInTurn && message.type === 'user' && SHELL_OUTPUT.test(message.content[0]?.text ?? '')
}

async function onAppend($, e, next) {
  const agent = e.agentId ?? ''
  noteRow(e)
  if (e.door === 'compaction') rewritten.add(agent)
  if (rewritten.has(agent)) return next(e)
  if (e.door === 'response') {
    noteCommands(e)
    await noteCalls(agent, e.message.content)
  }
  if (!agent && beginsATurn(e)) await announcePrompt($)
  if (e.door !== 'tool-result') return next(e)
  const stored = await storeResult($, e, next)
  noteResults(agent, e.message.content)
  return stored
}

function endCopying(agent) {
  rewritten.delete(agent)
  if (!agent) expectNoMoreCopies()
}

// Such a reply can bring no order but a look, and the history then goes with all that the client says.
function isBrief({ toolUses, usage }) {
  const size = usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens + usage.output_tokens
  return toolUses.length > 0 && size < standing.briefBelow
}

async function* onStep($, e, next) {
  endCopying(e.agentId ?? '')
  await disarm($, e.agentId ?? '')
  notePastTheEcho(e.agentId ?? '')
  await attempt(() => checkPrune($, e.agentId))
  const [began_at, selected] = await Promise.all([seconds($), attempt(() => $.session.model())])
  const paced = atPace(e, selected)
  const sentFrom = attempt(() => setup($, selected))
  heard.requests.add(e.agentId ?? '')
  let step
  try {
    step = yield* next(paced)
  } finally {
    heard.requests.delete(e.agentId ?? '')
    heard.requestsEnded++
  }
  if (!step.usage) return step
  const about = attempt(() => aboutReply($, e.agentId)) // the next tool need not wait for it
  const fields = async () => ({
    ...(await about),
    role: e.agentId ? 'subagent' : 'main',
    agent: e.agentId,
    began_at,
    setup: await sentFrom,
    selected,
    model: e.model,
    effort: String(paced.effort ?? ''),
    chosen_effort: String(e.effort ?? ''),
    usage: step.usage,
    calls: step.toolUses.map(({ name }) => name),
  })
  const told = isBrief(step) ? send($, 'reply', fields) : tell($, 'reply', fields)
  const looked = told.then(answer => answer.look && showHistory($, 'look', e.agentId))
  attempt(() => $.session.waitUntil(looked))
  return step
}

async function onCommand($, e) {
  if (e.args.trim()) {
    if (standing.session !== (await $.session.id())) await start($)
    const { text } = await tell($, 'command', () => ({ word: e.args }))
    return { text: text ?? 'CacheLane is not answering; `cachelane doctor` says why.', isTextDisplayOnly: true }
  }
  const ran = await $.process.run([...COMMAND, 'status', '--limits']).catch(error => ({ stderr: String(error) }))
  return { text: (ran.stdout || ran.stderr).trim(), isTextDisplayOnly: true }
}

export function register(on) {
  on('session.start', async ($, e, next) => {
    const description = 'What CacheLane does here, and your limits; on, keep or off for this session; or pace'
    await attempt(() => $.command.register({ name: 'cachelane', description, immediate: true }))
    heard.isHeadless = e.isInteractive === false
    await recollect($)
    await start($)
    return next(e)
  })
  on('classic.SessionStart', ($, e, next) => {
    if (e.source !== 'compact') heard.cold = e.prompt_cache_likely_expired
    return hearClassic($, e, next)
  })
  on('classic.UserPromptSubmit', hearClassic)
  on('classic.Stop', ($, e, next) => {
    heard.tasks = e.background_tasks ?? []
    return hearClassic($, e, next)
  })
  on('classic.PostToolBatch', async ($, e, next) => {
    const result = await next(e)
    await armIfOrdered($, e.agent_id ?? '')
    return result
  })
  on('prompt.submit', async ($, e, next) => {
    if (e.turnId) return next(e)
    endCopying('')
    isAnnounced = false
    isSubmitted = true
    try {
      return await next(e)
    } finally {
      isSubmitted = false
    }
  })
  on('turn.start', async ($, e, next) => {
    if (e.agentId) return next(e)
    isInTurn = true
    await announcePrompt($)
    return next(e)
  })
  on('turn.step', onStep)
  on('turn.complete', async ($, e, next) => {
    await disarm($, e.agentId ?? '')
    forgetCalls(e.agentId ?? '')
    if (e.agentId) return next(e)
    isInTurn = false
    isAnnounced = false
    tell($, 'rest')
    await remember($)
    return next(e)
  })
  on('session.append', onAppend)
  on('session.compact', ($, e, next) => onCompact($, e, next, isInTurn)).catch(onCompactFailure)
  on('ui.render', { component: DRAWN }, onRender)
  // By pattern, since an older client refuses a mod that names an event which it lacks.
  on('session.*', { id: /./ }, async ($, e, next) => {
    if (next.event !== 'session.load') return next(e)
    const result = await onRewind($, e, next)
    await remember($)
    return result
  })
  on('tool.*', { tool: RECALL, for: 'list' }, async ($, e, next) => {
    const offer = await next(e)
    if (e.agentId && offer.isOffered) heard.agentsWithRecall.add(e.agentId)
    return offer
  })
  on('classic.PreCompact', onPreCompact)
  on('tool.describe', async ($, e, next) => {
    const described = await next(e)
    return standing.defer.includes(e.tool) ? { ...described, isDeferred: true } : described
  })
  on('agent.offer', onAgentOffer)
  on('agent.spawn', onSpawn)
  on('ui.*', { kind: 'suggestion' }, onSuggestion)
  on('http.fetch', { init: { body: RECAP } }, onRecapRequest)
  on('command.run', { command: 'recap' }, onRecapCommand)
  on('command.run', { command: 'cachelane' }, onCommand)
  on('command.run', { command: CHANGES_THE_CACHE }, ($, e, next) => {
    heard.commands++
    if (e.command === 'effort') heard.choseEffort = true
    return next(e)
  })
  on('session.end', async ($, e, next) => {
    await stepAside($) // first, since an unload allows little time
    await send($, 'end')
    await stepAside($) // an answer may have been on its way
    return next(e)
  })
}
