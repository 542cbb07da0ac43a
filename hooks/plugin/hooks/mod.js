// Reports to `cachelane hook event`, and carries out the answers. It decides nothing.
import { aboutReply, attempt, heard, setup } from './client.js'
import { COMMAND } from './command.js'
import { onCompact, onPreCompact } from './compaction.js'
import { report, seconds, send, standing, stepAside, tell } from './link.js'
import { noteCall, onResult } from './output.js'

const CHANGES_THE_CACHE = /^(effort|fast|login|logout|output-style)$/
let isInTurn = false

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

async function* onStep($, e, next) {
  const began_at = await seconds($)
  const sentFrom = attempt(() => setup($))
  heard.requests.add(e.agentId ?? '')
  let step
  try {
    step = yield* next(e)
  } finally {
    heard.requests.delete(e.agentId ?? '')
    heard.requestsEnded++
  }
  if (!step.usage) return step
  const told = report($, e.agentId ? 'subagent' : 'main', e.agentId, {
    ...(await attempt(() => aboutReply($, e.agentId))),
    began_at,
    setup: await sentFrom,
    model: e.model,
    effort: String(e.effort ?? ''),
    usage: step.usage,
    calls: step.toolUses.map(({ name }) => name),
  })
  attempt(() => $.session.waitUntil(told))
  return step
}

async function showStatus($) {
  const ran = await $.process.run([...COMMAND, 'status', '--limits']).catch(error => ({ stderr: String(error) }))
  return { text: (ran.stdout || ran.stderr).trim(), isTextDisplayOnly: true }
}

export function register(on) {
  on('session.start', async ($, e, next) => {
    const description = 'What CacheLane does here, and your limits'
    await attempt(() => $.command.register({ name: 'cachelane', description, immediate: true }))
    await start($)
    return next(e)
  })
  on('classic.SessionStart', hearClassic)
  on('classic.UserPromptSubmit', hearClassic)
  on('classic.Stop', ($, e, next) => {
    heard.tasks = e.background_tasks ?? []
    return hearClassic($, e, next)
  })
  on('turn.start', async ($, e, next) => {
    if (e.agentId) return next(e)
    isInTurn = true
    if (standing.session !== (await $.session.id())) await start($) // after /clear or a resume
    await tell($, 'prompt')
    return next(e)
  })
  on('turn.step', onStep)
  on('turn.complete', ($, e, next) => {
    if (e.agentId) return next(e)
    isInTurn = false
    tell($, 'rest')
    return next(e)
  })
  on('session.append', { door: 'response' }, noteCall)
  on('session.append', { door: 'tool-result' }, onResult)
  on('session.compact', ($, e, next) => onCompact($, e, next, isInTurn))
  on('classic.PreCompact', onPreCompact)
  on('tool.describe', async ($, e, next) => {
    const described = await next(e)
    return standing.defer.includes(e.tool) ? { ...described, isDeferred: true } : described
  })
  on('command.run', { command: 'cachelane' }, showStatus)
  on('command.run', { command: CHANGES_THE_CACHE }, ($, e, next) => {
    heard.commands++
    return next(e)
  })
  on('session.end', async ($, e, next) => {
    await stepAside($) // first, since an unload allows little time
    await send($, 'end')
    await stepAside($) // an answer may have been on its way
    return next(e)
  })
}
