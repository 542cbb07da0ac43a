// Takes an event to Python and brings its answer back. One child stays open, since starting one for each is slow.
import { attempt } from './client.js'
import { COMMAND, EVENT, EVENTS } from './command.js'

const LONGEST_LINE = 1 << 20 // characters; the client limits what is sent at once
const NEEDS_A_NEW_CHILD = ['wake', 'end'] // a ping must go by today's variables, and the open one ends with the session

let child // its token
let canStayOpen = true // an older client cannot

async function opened($) {
  if (child || !canStayOpen) return child
  child = (await attempt(() => $.process.open({ argv: [...COMMAND, ...EVENTS] })))?.token
  canStayOpen = Boolean(child)
  return child
}

async function lineFrom($, token, line) {
  await $.process.send({ token, text: `${line}\n` })
  let answer = ''
  while (!answer.endsWith('\n')) {
    const piece = await $.process.read({ token })
    if (piece.exit) throw new Error('it has ended')
    if (piece.stream === 'stdout') answer += piece.text
  }
  return answer
}

async function throughPipe($, token, line, timeoutMs) {
  let timer
  const tooLate = new Promise((_, reject) => {
    timer = $.clock.after(timeoutMs, () => reject(new Error('it is too slow')))
  })
  try {
    return await Promise.race([lineFrom($, token, line), tooLate])
  } catch (error) {
    child = undefined // a late answer would be taken for the next one
    attempt(() => $.process.close({ token }))
    throw error
  } finally {
    timer.cancel()
  }
}

export async function ask($, event, timeoutMs) {
  const line = JSON.stringify(event)
  const token = line.length < LONGEST_LINE && !NEEDS_A_NEW_CHILD.includes(event.event) && (await opened($))
  if (token) return JSON.parse(await throughPipe($, token, line, timeoutMs))
  return JSON.parse((await $.process.run([...COMMAND, ...EVENT], { stdin: line, timeoutMs })).stdout)
}
