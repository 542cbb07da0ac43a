// Sends events to `cachelane hook event`, one at a time, and keeps the standing orders in its answers.
import { attempt, facts, heard } from './client.js'
import { COMMAND, EVENT } from './command.js'
import { describeHistory } from './history.js'
import { liftSteps, takeSteps } from './pace.js'
import { cancelPrunes, orderPrune } from './pruning.js'
import { hold, release } from './variables.js'

const START_MS = 5000
const EVENT_MS = 2000

export const standing = { session: undefined, defer: [], outputFrom: null }
let queue = Promise.resolve()
let timer

export async function seconds($) {
  return (await $.clock.now()) / 1000
}

// Puts the client back as it would be without us, until the next answer.
export function stepAside($) {
  timer?.cancel()
  cancelPrunes()
  liftSteps()
  standing.outputFrom = null
  return release($)
}

async function ping($, order) {
  const from = order.agent ? { agentId: order.agent } : {}
  const request = { prompt: order.prompt }
  return order.max_tokens ? $.model.complete({ ...request, from, maxTokens: order.max_tokens }) : $.model.fork(request)
}

async function carryOutPing($, order) {
  const began_at = await seconds($)
  const result = await attempt(() => ping($, order))
  const isSkipped = !result || ['nothing-to-fork', 'aborted'].includes(result.reason)
  const outcome = isSkipped ? 'skipped' : result.reason === 'api-error' ? 'failed' : 'done'
  await report($, 'ping', order.agent, { began_at, outcome, usage: result?.usage, model: result?.model ?? '' })
}

// Set while our own /compact is on its way to the compaction hook, which takes it.
export const summaryOrder = { isOut: false }

// As a command, since a mod's own `$.session.compact()` would pass its hook by.
async function carryOutSummary($) {
  summaryOrder.isOut = true
  await attempt(() => $.command.run({ command: 'compact' }))
  if (!summaryOrder.isOut) return
  summaryOrder.isOut = false
  await report($, 'compaction', undefined, { outcome: 'skipped' })
}

export function showHistory($, cause, agent, rows) {
  return tell($, 'history', async () => ({
    ...(await describeHistory($, agent, rows ?? (await $.session.messages(agent ? { agentId: agent } : undefined)))),
    cause,
    agent,
    agent_has_recall: !agent || heard.agentsWithRecall.has(agent),
  }))
}

async function wake($) {
  const answer = await tell($, 'wake')
  if (answer.look) await showHistory($, 'look')
  if (answer.do === 'ping') await carryOutPing($, answer)
  if (answer.do === 'compact') await carryOutSummary($)
}

async function obey($, answer) {
  if (answer.step_aside) return stepAside($)
  for (const [name, value] of Object.entries(answer.env ?? {})) {
    await (value === null ? release($, name) : hold($, name, value))
  }
  if (answer.defer) {
    standing.defer = answer.defer
    $.ui.invalidate('tool.describe') // the client has described its tools already, to count them for us
  }
  if ('output_from' in answer) standing.outputFrom = answer.output_from
  takeSteps(answer)
  if (answer.prune) orderPrune(answer.agent ?? '')
  if (answer.notice) $.ui.log(answer.notice)
  if (!('wake_at' in answer)) return
  timer?.cancel()
  if (!answer.wake_at) return
  const wait = Math.max(0, answer.wake_at - (await seconds($)))
  timer = $.clock.after(wait * 1000, () => attempt(() => wake($)))
}

async function exchange($, event, fields) {
  const stdin = JSON.stringify({ event, at: await seconds($), session_id: standing.session, ...fields })
  const timeoutMs = event === 'start' ? START_MS : EVENT_MS
  const answer = JSON.parse((await $.process.run([...COMMAND, ...EVENT], { stdin, timeoutMs })).stdout)
  await obey($, answer)
  return answer
}

// `fields` is called when the event's turn comes. If anything fails, the answer is to step aside.
export function send($, event, fields = () => ({})) {
  queue = queue
    .then(async () => exchange($, event, await fields()))
    .catch(async () => {
      await stepAside($)
      return { step_aside: true }
    })
  return queue
}

// An event that can bring an order goes with all that the client says now.
export function tell($, event, fields = () => ({})) {
  return send($, event, async () => ({ ...(await facts($)), ...(await fields()) }))
}

export function report($, role, agent, fields) {
  return tell($, 'reply', () => ({ role, agent, ...fields }))
}
