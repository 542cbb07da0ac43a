// A thread's history as the planner is shown it, and as the planner hands it back.

function textsOf(content) {
  return typeof content === 'string' ? [content] : content.filter(({ type }) => type === 'text').map(({ text }) => text)
}

// What the client really sends, with all that lies between two replies as one message.
async function sent($, agentId) {
  const messages = []
  for (const { role, content } of await $.session.messages(agentId ? { as: 'api', agentId } : { as: 'api' })) {
    const isReply = role === 'assistant'
    if (messages.at(-1)?.isReply === isReply) messages.at(-1).content.push(...content)
    else messages.push({ isReply, content: [...content] })
  }
  return messages
}

// No row shows what the client attached to a result: a nested CLAUDE.md, a skill's body, a prompt typed meanwhile.
function besideResults(messages, rows) {
  const shown = new Map(rows.flatMap(row => row.toolResults ?? []).map(result => [result.tool_use_id, result.text]))
  const prompts = new Set(rows.map(row => row.text.trim()))
  const beside = {}
  for (const { content } of messages) {
    const results = content.filter(({ type }) => type === 'tool_result')
    for (const result of results) {
      const parts = result.content ?? ''
      const whole = textsOf(parts).join('\n').trim()
      const own = (shown.get(result.tool_use_id) ?? '').trim()
      const differs = !whole.startsWith(own)
      const siblings = result === results.at(-1) ? textsOf(content).filter(text => !prompts.has(text.trim())) : []
      const texts = [differs ? '' : whole.slice(own.length), ...siblings].filter(Boolean)
      const media = typeof parts === 'string' ? 0 : parts.filter(({ type }) => type !== 'text').length
      if (differs || texts.length || media) beside[result.tool_use_id] = { differs, texts, media }
    }
  }
  return beside
}

function isPrompt(row) {
  return row?.role === 'user' && !row.toolResults?.length
}

function indexOfLastRow(content, rows, from) {
  const call = content.findLast(({ type }) => type === 'tool_use')
  const said = textsOf(content).at(-1)?.trim()
  const isLast = row => (call ? row.toolUses.some(use => use.tool_use_id === call.id) : row.text.trim() === said)
  return rows.findIndex((row, index) => index >= from && row.role === 'assistant' && isLast(row))
}

// Nor does a row show the files that came with a prompt, or a message that follows an answer in the user's name: a Stop
// hook's, or a scheduled prompt. Such a message stays as long as that answer does.
function besideWords(messages, rows) {
  const beside = {}
  let next = 0
  let isAligned = true
  for (const { isReply, content } of messages) {
    if (isReply) {
      const last = indexOfLastRow(content, rows, next)
      isAligned = last >= 0
      if (isAligned) next = last + 1
      continue
    }
    if (!isAligned) continue
    const first = next
    while (rows[next]?.role === 'user') next++
    const texts = textsOf(content)
    const media = content.filter(({ type }) => type !== 'text' && type !== 'tool_result').length
    const prompts = rows.slice(first, next).filter(isPrompt)
    const characters = texts.join('').length - prompts.map(row => row.text).join('').length
    const share = { characters: Math.ceil(characters / prompts.length), media: Math.ceil(media / prompts.length) }
    for (const row of prompts) beside[row.handle] = share
    if (first && first === next) beside[rows[first - 1].handle] = { texts }
  }
  return beside
}

// Without the structured copy of each result, which can be as large again.
function shownRow({ role, text, handle, toolUses, toolResults }, index) {
  return {
    role,
    text,
    handle: handle ?? String(index),
    toolUses: toolUses.map(({ tool_use_id, tool, input }) => ({ tool_use_id, tool, input })),
    toolResults: toolResults?.map(({ tool_use_id, text }) => ({ tool_use_id, text })),
  }
}

export async function describeHistory($, agentId, rows) {
  const messages = await sent($, agentId)
  const shown = rows.map(shownRow)
  return { messages: shown, beside: { ...besideWords(messages, shown), ...besideResults(messages, rows) } }
}

export function rowsFor(answered, rows) {
  const byHandle = new Map(rows.map(row => [row.handle, row]))
  return answered.map(row => (row.handle ? byHandle.get(row.handle) : row))
}

// The prompts go between the summary and the latest exchange, which the client keeps by itself.
export function withPrompts([summary, ...latest], keep, rows) {
  const present = new Set(latest.map(row => row.handle))
  const wanted = keep
    .filter(kept => !present.has(kept.in_place_of ?? kept))
    .map(kept => (typeof kept === 'string' ? { handle: kept } : { role: 'user', toolUses: [], text: kept.text }))
  return [summary, ...rowsFor(wanted, rows), ...latest]
}

// Which of these texts the client would no longer send.
export async function missingFrom($, agentId, texts) {
  const blocks = (await sent($, agentId)).flatMap(({ content }) => content)
  const present = blocks.flatMap(block => (block.type === 'tool_result' ? textsOf(block.content ?? '') : textsOf([block])))
  return texts.filter(text => !present.some(other => other.includes(text.trim())))
}
