// Carries out the steps that make a plan's limit last.
import { attempt, heard } from './client.js'
import { send } from './link.js'

// A recap raises no event but its request, and its switch is read only at the start.
export const RECAP = /"The user stepped away and is coming back\. Recap/
const NO_STEPS = { quiet: false, ask_at_spawn: false, effort: null }
const REFUSAL = JSON.stringify({ type: 'error', error: { type: 'invalid_request_error', message: 'CacheLane: pace' } })

const steps = { ...NO_STEPS }
const sources = new Map() // where each kind of agent is defined
let isRecapWanted = false

export function takeSteps(answer) {
  for (const step of Object.keys(steps)) {
    if (step in answer) steps[step] = answer[step]
  }
}

export function liftSteps() {
  takeSteps(NO_STEPS)
}

export function onAgentOffer($, e, next) {
  sources.set(e.agent, e.source)
  return next(e)
}

export async function onSpawn($, e, next) {
  if (!steps.ask_at_spawn || e.fork || e.resume || e.isTeammate) return next(e)
  const { model } = await send($, 'spawn', async () => ({
    agent_type: e.subagentType,
    source: sources.get(e.subagentType),
    named_model: e.model,
    model_for_all: await attempt(() => $.env.get('CLAUDE_CODE_SUBAGENT_MODEL')),
    cwd: await $.session.root(),
  }))
  return next(model ? { ...e, model } : e)
}

export function onSuggestion($, e, next) {
  return next.event === 'ui.offer' && steps.quiet ? { isShown: false } : next(e)
}

export async function onRecapCommand($, e, next) {
  isRecapWanted = true
  try {
    return await next(e)
  } finally {
    isRecapWanted = false
  }
}

function asksForARecap(body) {
  const last = JSON.parse(body).messages.findLast(({ role }) => role === 'user').content
  return RECAP.test(JSON.stringify(last.at?.(-1)?.text ?? last).slice(0, 80))
}

export function onRecapRequest($, e, next) {
  const isUnasked = steps.quiet && !isRecapWanted && !heard.requests.size && next.origin.plugin === 'engine'
  if (!isUnasked || !asksForARecap(e.init.body)) return next(e)
  return { value: { status: 400, ok: false, headers: { 'content-type': 'application/json' }, text: REFUSAL } }
}

// Only the main thread, and only on the model that the order was made for.
export function atPace(step, selected) {
  const effort = !step.agentId && selected === steps.effort?.model && steps.effort.levels[step.effort]
  return effort ? { ...step, effort } : step
}
