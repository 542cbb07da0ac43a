// The mod against Claude Code's own engine, with the planner and the client's answers played by the test.
import { expect, mock, test } from 'claude-code/testing'

const TTL = 'CLAUDE_CODE_PROMPT_CACHE_TTL'
const WINDOW = 'CLAUDE_CODE_AUTO_COMPACT_WINDOW'
const ROWS = [{ role: 'user', text: 'Hello', toolUses: [] }]

// `answers` has the planner's answer to each kind of event, or what it prints, or 'timeout'.
function world(on, answers, env = {}, refusing = []) {
  const events = []
  const clock = mock.clock(on, { now: 1_000_000 })
  on('session.id', () => ({ value: 's' }))
  on('session.root', () => ({ value: '/p' }))
  on('session.model', () => ({ value: 'm' }))
  on('session.turns', () => ({ value: 0 }))
  on('session.authorize', () => ({ value: null }))
  on('session.version', () => ({ value: { version: '2.1.358' } }))
  on('session.usage', () => ({ value: { startedAt: 0, context: { window: 1_000_000 }, rateLimits: [] } }))
  on('session.messages', () => ({ value: [] }))
  on('settings.read', () => ({ value: {} }))
  on('agent.list', () => ({ value: [] }))
  on('tool.list', () => ({ value: [] }))
  on('session.start', ($, e) => ({ cwd: e.cwd }))
  on('session.end', ($, e) => ({ sessionId: e.sessionId }))
  on('turn.start', ($, e) => ({ turnId: e.turnId }))
  on('env.get', ($, e) => ({ value: env[e.name] }))
  on('env.set', ($, e) => {
    if (refusing.includes(e.name)) return { deny: 'not here' }
    if (e.value === undefined) delete env[e.name]
    else env[e.name] = e.value
    return { value: {} }
  })
  on('process.run', ($, e) => {
    const event = JSON.parse(e.init.stdin)
    events.push(event)
    const answer = answers[event.event] ?? {}
    if (answer === 'timeout') return { deny: 'timed out' }
    return { value: { exitCode: 0, stdout: typeof answer === 'string' ? answer : JSON.stringify(answer), stderr: '' } }
  })
  return { events, env, clock, replies: () => events.filter(({ event }) => event === 'reply') }
}

const start = $ => $.session.start({ cwd: '/p', surface: null, isInteractive: false })
const prompt = $ => $.turn.start({ text: 'Hello', turnId: 't' })

for (const [name, answer] of [['a timeout', 'timeout'], ['an answer that is not JSON', 'Traceback']]) {
  test(`${name} puts the variables back and cancels the wake-up`, async ($, on) => {
    const { env, events, clock } = world(on, { start: { env: { [TTL]: '1h' }, wake_at: 1100 }, prompt: answer })
    await start($)
    expect(env[TTL]).toBe('1h')
    await prompt($)
    await clock.advance(200_000)
    expect(env).toEqual({})
    expect(events.map(({ event }) => event)).toEqual(['start', 'prompt'])
  })
}

test('a refused variable costs only itself, and is reported', async ($, on) => {
  const { env, events } = world(on, { start: { env: { [WINDOW]: '200000', [TTL]: '1h' } } }, {}, [WINDOW])
  await start($)
  await prompt($)
  expect(env[TTL]).toBe('1h')
  expect(events[1]).toMatchObject({ refused: [WINDOW], held: [TTL] })
})

test('a ping that throws is reported as skipped', async ($, on) => {
  const { clock, replies } = world(on, { start: { wake_at: 1100 }, wake: { do: 'ping', prompt: '.', max_tokens: 1 } })
  on('model.complete', () => ({ deny: 'no such agent' }))
  await start($)
  await clock.advance(100_000)
  expect(replies()).toMatchObject([{ role: 'ping', outcome: 'skipped' }])
})

test('a summary that throws is reported as failed', async ($, on) => {
  const { replies } = world(on, {})
  await start($)
  await expect($.session.compact({ trigger: 'manual', messages: ROWS })).rejects.toThrow()
  expect(replies()).toMatchObject([{ role: 'compaction', outcome: 'failed' }])
})

test('a summary that a hook skips is reported as skipped', async ($, on) => {
  const { replies } = world(on, {})
  on('session.compact', () => ({ skip: 'not now' }))
  await start($)
  expect(await $.session.compact({ trigger: 'manual', messages: ROWS })).toEqual({ skip: 'not now' })
  expect(replies()).toMatchObject([{ role: 'compaction', outcome: 'skipped' }])
})

test("an ordered summary that never starts does not claim the user's next one", async ($, on) => {
  const { events, clock, replies } = world(on, { start: { wake_at: 1100 }, wake: { do: 'compact' } })
  on('session.compact', () => ({ skip: 'not now' }))
  await start($)
  await clock.advance(100_000)
  expect(replies()).toMatchObject([{ role: 'compaction', outcome: 'skipped' }])
  await $.session.compact({ trigger: 'manual', messages: ROWS })
  expect(events.find(({ event }) => event === 'history').cause).toBe('user')
})

test('a reloaded mod puts back what the last one held, unless it was changed since', async ($, on) => {
  const held = { [TTL]: { ours: '1h', before: '5m' }, [WINDOW]: { ours: '200000' } }
  const { env } = world(on, {}, { [TTL]: '1h', [WINDOW]: '500000', CACHELANE_HELD: JSON.stringify(held) })
  await start($)
  expect(env).toEqual({ [TTL]: '5m', [WINDOW]: '500000' })
})

test('an unload puts everything back, even with the planner gone', async ($, on) => {
  const { env } = world(on, { start: { env: { [TTL]: '1h', [WINDOW]: '200000' } }, end: 'timeout' })
  await start($)
  expect(env[WINDOW]).toBe('200000')
  await $.session.end({ reason: 'unload', sessionId: 's', resume: { id: 's' } })
  expect(env).toEqual({})
})

test('an open child that falls silent is closed, and the next event gets a new one', async ($, on) => {
  const { env, clock } = world(on, {})
  const answers = [{ env: { [TTL]: '1h' } }, 'silence', { env: { [WINDOW]: '9' } }]
  const calls = []
  on('process.open', () => ({ value: { token: `child ${calls.push('open')}` } }))
  on('process.send', () => ({ value: undefined }))
  on('process.close', () => (calls.push('close'), { value: undefined }))
  on('process.read', () => {
    const answer = answers.shift()
    return answer === 'silence' ? new Promise(() => {}) : { value: { stream: 'stdout', text: `${JSON.stringify(answer)}\n` } }
  })
  await start($)
  expect(env[TTL]).toBe('1h')
  const prompted = prompt($)
  await clock.advance(100)
  await clock.advance(3000)
  await prompted
  expect(env[TTL]).toBe(undefined)
  await start($)
  expect(calls).toEqual(['open', 'close', 'open'])
  expect(env[WINDOW]).toBe('9')
})
