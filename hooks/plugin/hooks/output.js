// Offers a command's output for shrinking. Every settings hook has finished with it by the time that it is stored.
import { send, standing } from './link.js'

const commands = new Map() // that are running, by their call's id
let isLastWord // unknown until one result has gone by

export function noteCommands(e) {
  for (const block of e.message.content) {
    if (block.type === 'tool_use' && block.name === 'Bash') commands.set(block.id, block.input.command)
  }
}

async function shrunk($, agent, block) {
  const command = commands.get(block.tool_use_id)
  commands.delete(block.tool_use_id)
  const output = block.content
  const isOffered = command && typeof output === 'string' && output.length >= (standing.outputFrom ?? Infinity)
  if (!isOffered) return block
  const answer = await send($, 'output', () => ({ agent, command, output, is_last_word: isLastWord }))
  return answer.output ? { ...block, content: answer.output } : block
}

export async function storeResult($, e, next) {
  if (e.origin.tool !== 'Bash') return next(e)
  const content = await Promise.all(e.message.content.map(block => shrunk($, e.agentId, block)))
  const isChanged = content.some((block, at) => block !== e.message.content[at])
  const stored = await next(isChanged ? { ...e, message: { ...e.message, content } } : e)
  isLastWord = next.trace?.every(({ tier }) => tier === 'core' || tier === 'builtin')
  return stored
}
