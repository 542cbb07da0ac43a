// Has the client offer a thread's history before its next request, by lowering its compaction threshold for an instant.
//
// Every thread and every child process would see that variable. So it is set after the user's own hooks have run, never
// while a tool runs, and a new call waits until it has gone.
import { heard } from './client.js'
import { hold, release } from './variables.js'

const THRESHOLD = 'CLAUDE_AUTOCOMPACT_PCT_OVERRIDE'
const ARMED_MS = 3000 // if no request has followed by then, none will
const ECHO_MS = 5000
const ONLY_WAITS = /^(Agent|Task)$/

const ordered = new Set() // threads, by agent id; '' is the main one
const running = new Map() // for each thread, the calls whose results are still to come
const pastTheEcho = new Set() // threads that can no longer have read the lowered threshold
let armed // the thread that the threshold is lowered for
let disarmedAt = 0
let disarmed = Promise.resolve()
let onDisarmed

export function orderPrune(agent) {
  ordered.add(agent)
}

export function cancelPrunes() {
  ordered.clear()
}

export async function noteCalls(agent, blocks) {
  const calls = blocks.filter(({ type, name }) => type === 'tool_use' && !ONLY_WAITS.test(name)).map(({ id }) => id)
  if (!calls.length) return
  running.set(agent, [...(running.get(agent) ?? []), ...calls])
  await disarmed
}

export function noteResults(agent, blocks) {
  const left = (running.get(agent) ?? []).filter(id => !blocks.some(block => block.tool_use_id === id))
  if (left.length) running.set(agent, left)
  else running.delete(agent)
}

export function forgetCalls(agent) {
  running.delete(agent)
}

// Under the guard mod the client would make a summary, with no way for us to stop it.
export async function armIfOrdered($, agent) {
  if (armed !== undefined || running.size || heard.requests.has(agent)) return
  if (!ordered.delete(agent) || !heard.classicHooks) return
  armed = agent
  pastTheEcho.clear()
  const timer = $.clock.after(ARMED_MS, () => disarm($, agent))
  disarmed = new Promise(resolve => {
    onDisarmed = () => resolve(timer.cancel())
  })
  await hold($, THRESHOLD, '1')
}

export async function disarm($, agent) {
  if (armed !== agent) return
  await release($, THRESHOLD)
  armed = undefined
  disarmedAt = Date.now()
  onDisarmed()
}

export function isArmedFor(agent) {
  return armed === agent
}

// Once the threshold is back, a thread that has been answered or has made a request compacts only for a real need.
export function notePastTheEcho(agent) {
  if (armed === undefined) pastTheEcho.add(agent)
}

// Whether this thread's automatic compaction may come of the threshold that was lowered for another.
export function mayBeOurDoing(agent) {
  return armed !== undefined || (Date.now() - disarmedAt < ECHO_MS && !pastTheEcho.has(agent))
}
