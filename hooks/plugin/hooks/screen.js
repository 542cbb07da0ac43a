// The terminal draws every row of a new history again, under the originals. Those copies are drawn as nothing.

export const DRAWN = /^(UserMessage|AssistantMessage|ToolUse|ToolResult|ToolGroup|CommandOutput|TurnDuration)$/
const COPYING_MS = 3000

const drawn = new Set()
export const hidden = new Set()
let originals = new Set() // all that was on the screen before the last copies
let copies = []
let copyingUntil = 0

function rowOf({ requestId }) {
  return requestId.replace(/^collapsed-/, '')
}

export function expectCopies(listingId) {
  originals = new Set(drawn)
  copies = []
  copyingUntil = Date.now() + COPYING_MS
  if (listingId) hidden.add(listingId)
}

export function expectNoMoreCopies() {
  copyingUntil = 0
}

export function noteRow({ agentId, uuid }) {
  if (agentId || Date.now() > copyingUntil) return
  copies.push(uuid)
  hidden.add(uuid)
}

// A rewind to a copy leaves the originals on the screen whole, so from then on the copies stand in for them.
export async function onRewind($, e, next) {
  const result = await next(e)
  if (!result.skip && copies.includes(e.messages?.at(-1)?.handle)) {
    originals.forEach(row => hidden.add(row))
    copies.forEach(row => hidden.delete(row))
    $.ui.invalidate('ui.render')
  }
  return result
}

export function onRender($, e, next) {
  drawn.add(rowOf(e))
  return hidden.has(rowOf(e)) ? { type: 'Box', props: {}, children: [] } : next(e)
}
