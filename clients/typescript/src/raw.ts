/** File names need not be UTF-8, and are matched and sorted by their bytes. */

/** A string with one character for each byte. */
export type Raw = string;

export function toRaw(text: string): Raw {
  return Buffer.from(text).toString("latin1");
}

export function bytesOf(raw: Raw): Buffer {
  return Buffer.from(raw, "latin1");
}
