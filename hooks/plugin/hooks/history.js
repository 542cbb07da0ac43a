// A thread's history as the planner is shown it, and as the planner hands it back.

function textsOf(content) {
  return typeof content === 'string' ? [content] : content.filter(({ type }) => type === 'text').map(({ text }) => text)
}

function sent($, agentId) {
  return $.session.messages(agentId ? { as: 'api', agentId } : { as: 'api' })
}

// No row shows what the client attached to a result: a nested CLAUDE.md, a skill's body, a prompt typed meanwhile.
async function besideResults($, agentId, rows) {
  const shown = new Map(rows.flatMap(row => row.toolResults ?? []).map(result => [result.tool_use_id, result.text]))
  const prompts = new Set(rows.map(row => row.text.trim()))
  const beside = {}
  for (const { content } of await sent($, agentId)) {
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
  return { messages: rows.map(shownRow), beside: await besideResults($, agentId, rows) }
}

export function rowsFor(answered, rows) {
  const byHandle = new Map(rows.map(row => [row.handle, row]))
  return answered.map(row => (row.handle ? byHandle.get(row.handle) : row))
}

// The prompts go between the summary and the latest exchange, which the client keeps by itself.
export function withPrompts([summary, ...latest], keep, rows) {
  const wanted = keep.map(kept => (typeof kept === 'string' ? { handle: kept } : { role: 'user', toolUses: [], ...kept }))
  const present = new Set(latest.map(row => row.handle))
  return [summary, ...rowsFor(wanted, rows).filter(row => !row.handle || !present.has(row.handle)), ...latest]
}

// Which of these texts the client would no longer send.
export async function missingFrom($, agentId, texts) {
  const blocks = (await sent($, agentId)).flatMap(({ content }) => content)
  const present = blocks.flatMap(block => (block.type === 'tool_result' ? textsOf(block.content ?? '') : textsOf([block])))
  return texts.filter(text => !present.some(other => other.includes(text.trim())))
}
