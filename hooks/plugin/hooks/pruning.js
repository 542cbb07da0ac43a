// Has the client offer a thread's history before its next request, by lowering its compaction threshold for an instant.
//
// Every thread and every child process sees that variable, so it is set last: when the prompt or the last result is
// stored, after the user's own hooks have run.
import { heard } from './client.js'
import { hold, release } from './variables.js'

const THRESHOLD = 'CLAUDE_AUTOCOMPACT_PCT_OVERRIDE'
const ECHO_MS = 5000

const ordered = new Set() // threads, by agent id; '' is the main one
const running = new Map() // for each thread, the calls whose results are still to come
let armed // the thread that the threshold is lowered for
let disarmedAt = 0

export function orderPrune(agent) {
  ordered.add(agent)
}

export function cancelPrunes() {
  ordered.clear()
}

export function noteCalls(agent, blocks) {
  const calls = blocks.filter(({ type }) => type === 'tool_use').map(({ id }) => id)
  running.set(agent, [...(running.get(agent) ?? []), ...calls])
}

// Whether these were the last results that the thread was waiting for.
export function noteResults(agent, blocks) {
  const left = (running.get(agent) ?? []).filter(id => !blocks.some(block => block.tool_use_id === id))
  if (left.length) running.set(agent, left)
  else running.delete(agent)
  return !left.length
}

// Under the guard mod the client would make a summary, with no way for us to stop it.
export async function armIfOrdered($, agent) {
  if (armed !== undefined || heard.requests.has(agent) || !ordered.delete(agent) || !heard.classicHooks) return
  armed = agent
  await hold($, THRESHOLD, '1')
}

export async function disarm($, agent) {
  if (armed !== agent) return
  await release($, THRESHOLD)
  armed = undefined
  disarmedAt = Date.now()
}

export function isArmedFor(agent) {
  return armed === agent
}

// Whether an automatic compaction may come of the lowered threshold, even if it is another thread's.
export function mayBeOurDoing() {
  return armed !== undefined || Date.now() - disarmedAt < ECHO_MS
}
