// Every compaction is put to the planner before it starts, and reported once it has ended.
import { attempt, heard } from './client.js'
import { missingFrom, rowsFor, withPrompts } from './history.js'
import { report, seconds, showHistory, summaryOrder, tell } from './link.js'
import { disarm, isArmedFor, mayBeOurDoing, notePastTheEcho } from './pruning.js'
import { expectCopies } from './screen.js'

const SILENTLY = { skip: ' ' }
const mustStay = new Map() // for each thread that was just pruned, what it should still send
const pruning = new Set() // threads whose prune has not been answered yet
let isOurSummary = false

function causeOf(e, isInTurn) {
  if (e.trigger === 'auto') return e.agentId || isInTurn ? 'full' : 'idle'
  if (!summaryOrder.isOut || e.agentId) return 'user'
  summaryOrder.isOut = false
  return 'plugin'
}

function isAnEcho(e) {
  return ['auto', 'precompute'].includes(e.trigger) && mayBeOurDoing(e.agentId ?? '')
}

async function spent($) {
  return (await attempt(() => $.session.usage()))?.cost?.usd ?? 0
}

async function summarise($, e, next, cause, { instructions, keep = [] }) {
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
  if (answer.cancel) return { skip: 'the summary came back empty, so the conversation stands' }
  if (!result.messages || !keep.length) return result
  if (!e.agentId) expectCopies()
  return { ...result, messages: withPrompts(result.messages, keep, e.messages) }
}

function replaced(e, answer) {
  const messages = rowsFor(answer.messages, e.messages)
  mustStay.set(e.agentId, answer.must_stay ?? [])
  if (!e.agentId) expectCopies(answer.messages.find(row => row.toolUses?.length)?.toolUses[0].tool_use_id)
  return { messages }
}

// Whatever goes wrong here, no summary follows.
async function prune($, e) {
  pruning.add(e.agentId)
  await disarm($, e.agentId ?? '')
  notePastTheEcho(e.agentId ?? '')
  const answer = await showHistory($, 'prune', e.agentId, e.messages)
  const result = answer.messages ? replaced(e, answer) : SILENTLY
  pruning.delete(e.agentId)
  return result
}

export async function onCompact($, e, next, isInTurn) {
  if (e.trigger === 'auto' && isArmedFor(e.agentId ?? '')) return prune($, e)
  if (isAnEcho(e)) {
    if (e.trigger === 'auto') notePastTheEcho(e.agentId ?? '') // so a real need is met when it comes again
    return SILENTLY
  }
  if (e.trigger === 'precompute') return next(e)
  const cause = causeOf(e, isInTurn)
  const answer = await showHistory($, cause, e.agentId, e.messages)
  if (answer.messages && cause !== 'user') return replaced(e, answer)
  if (cause === 'plugin' && (answer.cancel || answer.step_aside)) {
    await report($, 'compaction', e.agentId, { outcome: 'skipped' })
    return SILENTLY
  }
  return summarise($, e, next, cause, answer)
}

export function onCompactFailure($, e, next) {
  const isOurDoing = isAnEcho(e) || pruning.has(e.agentId)
  pruning.delete(e.agentId)
  return isOurDoing && !next.called ? SILENTLY : next(e)
}

// Checks a pruned history against what the client is about to send, and puts back what is missing.
export async function checkPrune($, agentId) {
  const texts = mustStay.get(agentId)
  mustStay.delete(agentId)
  const missing = texts?.length ? await missingFrom($, agentId, texts) : []
  if (!missing.length) return
  const content = missing.map(text => ({ type: 'text', text }))
  await $.session.append({ agentId, message: { type: 'user', content } })
  await tell($, 'lost', () => ({ agent: agentId }))
}

// The user did not ask for ours, so their PreCompact hooks must hear of it as automatic.
export function onPreCompact($, e, next) {
  return next(isOurSummary ? { ...e, trigger: 'auto' } : e)
}
