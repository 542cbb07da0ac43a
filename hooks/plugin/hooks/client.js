// What Claude Code says of itself right now. A call that an older client lacks, or a guard refuses, costs one fact.
import { describe, refused } from './variables.js'

export const RECALL = /^mcp__(plugin_cachelane_)?cachelane__cachelane_expand$/
const SETTINGS = ['promptCacheTtl', 'autoCompactWindow', 'modelSettings']

// What only reaches a mod through its hooks.
export const heard = {
  classicHooks: false, // the guard mod keeps these from us, and compactions with them
  transcript: undefined,
  cold: undefined, // whether a resumed conversation's cache had expired
  agentsWithRecall: new Set(),
  tasks: [],
  commands: 0, // that can change what a request is cached under
  choseEffort: false, // since the last prompt
  isHeadless: false,
  requests: new Set(), // the threads that have one in flight
  requestsEnded: 0,
}
const windowId = String(Math.random())

export async function attempt(call) {
  try {
    return await call()
  } catch {
    return undefined
  }
}

async function login($) {
  try {
    return (await $.session.authorize())?.kind === 'bearer' ? 'subscription' : 'key'
  } catch {
    return 'unknown'
  }
}

let lastConfig

async function configured($) {
  const rows = (await attempt(() => $.config.list())) ?? []
  lastConfig = Object.fromEntries(rows.map(row => [row.key, row.value]))
  return lastConfig
}

function setupOf(model, config) {
  return JSON.stringify([windowId, heard.commands, model, config.thinking, config.fast, config.outputStyle])
}

// It differs once the next request could no longer read what the last one cached. The settings are slow to list, so
// they are as the last event found them: after a change in mid-turn, a pause sees a difference and makes no ping.
export async function setup($, model) {
  return setupOf(model, lastConfig ?? (await configured($)))
}

// Its name, if the model is offered it and it has a transcript to search.
async function recallTool($, tools, transcript) {
  const tool = tools?.find(({ name }) => RECALL.test(name))?.name
  if (!tool || !transcript) return false
  const shouldBeWritten = heard.requestsEnded > 2 // the file is made a moment after the first reply
  if (shouldBeWritten && !(await $.fs.exists(transcript))) return false
  return (await $.tool.check({ tool, input: {} })).decision !== 'deny' && tool
}

export async function facts($) {
  const [model, config, settings, usage, info, agents, version, variables] = await Promise.all([
    $.session.model(),
    configured($),
    $.settings.read(),
    $.session.usage({ breakdown: 'summary' }),
    attempt(() => $.session.info()),
    $.agent.list(),
    $.session.version(),
    describe($),
  ])
  const { breakdown, tokens } = usage.context
  const transcript = info?.transcriptPath ?? heard.transcript
  return {
    ...variables,
    version: version.version,
    cwd: await $.session.root(),
    transcript,
    login: await login($),
    limits: usage.rateLimits,
    model,
    setup: setupOf(model, config),
    size: tokens ?? 0,
    window: breakdown?.rawMaxTokens,
    window_source: breakdown?.autocompactSource,
    threshold: breakdown?.autoCompactThreshold,
    auto_compaction: breakdown?.isAutoCompactEnabled === true,
    idle_compaction: config.idleCompaction !== false && settings.idleCompaction !== false,
    settings: Object.fromEntries(SETTINGS.map(key => [key, settings[key]])),
    recall: (await attempt(() => recallTool($, breakdown?.mcpTools, transcript))) ?? false,
    quiet_choices: [config.promptSuggestionEnabled, config.recap],
    headless: heard.isHeadless,
    cold: heard.cold,
    guarded: !heard.classicHooks,
    refused: [...refused],
    busy: [...heard.requests],
    agents: agents.filter(({ status }) => ['pending', 'running', 'waiting'].includes(status)).map(({ id }) => id),
    tasks: heard.tasks.filter(({ status }) => status === 'running').map(({ type }) => type),
    asking: info?.state?.status === 'waiting',
    draft: Boolean((await attempt(() => $.prompt.read()))?.text),
  }
}

// The client counts written tokens without saying for how long.
export async function aboutReply($, agent) {
  const usage = await $.session.usage()
  const now = { limits: usage.rateLimits, size: usage.context.tokens ?? 0, headless: heard.isHeadless }
  if (!agent) return { ...now, written_for: usage.promptCache?.ttl }
  const found = (await $.agent.list()).find(({ id }) => id === agent)
  return { ...now, agent, agent_type: found?.type, written_for: found?.lastRequest?.cacheTtl }
}
