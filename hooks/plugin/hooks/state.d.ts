// What memory.js keeps across a reload. Claude Code wants it declared.
export type CachelaneMemory = { classicHooks: boolean; transcript?: string; hidden: string[] }

declare module 'claude-code' {
  interface PluginState {
    cachelane: { memory: CachelaneMemory }
  }
}
