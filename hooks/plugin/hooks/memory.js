// What must outlive a reload of the mod, which forgets its variables.
import { attempt, heard } from './client.js'
import { hidden } from './screen.js'

export function remember($) {
  const { classicHooks, transcript } = heard
  return attempt(() => $.state.set({ plugin: 'cachelane', key: 'memory' }, { classicHooks, transcript, hidden: [...hidden] }))
}

export async function recollect($) {
  const memory = (await attempt(() => $.state.get({ plugin: 'cachelane', key: 'memory' })))?.value
  if (!memory) return
  heard.classicHooks ||= memory.classicHooks
  heard.transcript ??= memory.transcript
  memory.hidden.forEach(row => hidden.add(row))
  $.ui.invalidate('ui.render')
}
