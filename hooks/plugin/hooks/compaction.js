// Every compaction is put to the planner before it starts, and reported once it has ended.
import { attempt, heard } from './client.js'
import { report, seconds, summaryOrder, tell } from './link.js'

const SILENTLY = { skip: ' ' }
let isOurSummary = false

function causeOf(e, isInTurn) {
  if (e.trigger === 'auto') return e.agentId || isInTurn ? 'full' : 'idle'
  if (!summaryOrder.isOut || e.agentId) return 'user'
  summaryOrder.isOut = false
  return 'plugin'
}

async function spent($) {
  return (await attempt(() => $.session.usage()))?.cost?.usd ?? 0
}

async function summarise($, e, next, cause, instructions) {
  const began_at = await seconds($)
  const spentBefore = await spent($)
  const requestsBefore = heard.requestsEnded
  async function ended(fields) {
    // The client's total is the only record of its retries, and is of use if nothing else was billed meanwhile.
    const client_usd = heard.requestsEnded === requestsBefore ? (await spent($)) - spentBefore : 0
    return report($, 'compaction', e.agentId, { began_at, client_usd, model: '', ...fields })
  }
  const guided = instructions ? { ...e, instructions: `${e.instructions ?? ''}\n${instructions}`.trim() } : e
  isOurSummary = cause === 'plugin'
  let result
  try {
    result = await next(guided)
  } catch (error) {
    await ended({ outcome: next.signal.aborted ? 'skipped' : 'failed' })
    throw error
  } finally {
    isOurSummary = false
  }
  const outcome = result.messages ? 'done' : 'skipped'
  const answer = await ended({ outcome, usage: result.usage, summary: result.messages?.[0]?.text })
  return answer.cancel ? { skip: 'the summary came back empty, so the conversation stands' } : result
}

export async function onCompact($, e, next, isInTurn) {
  if (e.trigger === 'precompute') return next(e)
  const cause = causeOf(e, isInTurn)
  const answer = await tell($, 'history', () => ({ cause, agent: e.agentId }))
  if (cause === 'plugin' && (answer.cancel || answer.step_aside)) {
    await report($, 'compaction', e.agentId, { outcome: 'skipped' })
    return SILENTLY
  }
  return summarise($, e, next, cause, answer.instructions)
}

// The user did not ask for ours, so their PreCompact hooks must hear of it as automatic.
export function onPreCompact($, e, next) {
  return next(isOurSummary ? { ...e, trigger: 'auto' } : e)
}
