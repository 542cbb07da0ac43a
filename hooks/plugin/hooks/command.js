// `cachelane install` writes the whole path here. From a marketplace, the command must be on the PATH.
export const COMMAND = ['cachelane']
export const EVENT = ['hook', 'event']
export const EVENTS = ['hook', 'events']
