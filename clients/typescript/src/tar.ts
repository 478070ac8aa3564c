/** Writes GNU tar. Times and owners are fixed, so that a repeated job is known by its bundle's bytes. */

import { createReadStream } from "node:fs";
import { lstat, readlink } from "node:fs/promises";
import { join } from "node:path";
import type { Stream } from "./types.js";

const BLOCK = 512;
const NAME_LENGTH = 100;
/** Some tools, such as zip, refuse times before 1980. */
const FIXED_TIME = Date.UTC(2000, 0) / 1000;
const KIND = { file: "0", link: "2", folder: "5", longTarget: "K", longName: "L" };

export async function* tar(root: string, entries: string[]): Stream<Uint8Array> {
  for (const name of entries) {
    const path = join(root, name);
    const stats = await lstat(path);
    if (stats.isDirectory()) yield headers(KIND.folder, name, 0o755);
    else if (stats.isSymbolicLink()) yield headers(KIND.link, name, 0o777, 0, await readlink(path));
    else {
      yield headers(KIND.file, name, stats.mode & 0o100 ? 0o755 : 0o644, stats.size);
      if (stats.size > 0) yield* contents(path, stats.size);
    }
  }
  yield Buffer.alloc(2 * BLOCK);
}

async function* contents(path: string, size: number): Stream<Uint8Array> {
  const file = createReadStream(path, { end: size - 1 });
  yield* file;
  if (file.bytesRead < size) throw new Error(`${path} shrank while it was being sent.`);
  yield padding(size);
}

function headers(kind: string, name: string, mode: number, size = 0, target = ""): Buffer {
  const long = [...overflow(KIND.longName, name), ...overflow(KIND.longTarget, target)];
  return Buffer.concat([...long, header(kind, name, mode, size, target)]);
}

/** A name that does not fit its field goes ahead as an entry of its own. */
function overflow(kind: string, name: string): Buffer[] {
  const bytes = Buffer.from(`${name}\0`);
  if (bytes.length <= NAME_LENGTH) return [];
  return [header(kind, "././@LongLink", 0o644, bytes.length, ""), bytes, padding(bytes.length)];
}

function header(kind: string, name: string, mode: number, size: number, target: string): Buffer {
  const block = Buffer.alloc(BLOCK);
  const octal = (value: number, offset: number, digits: number) =>
    block.write(`${value.toString(8).padStart(digits, "0")}\0`, offset);
  const [owner, group, time] = [0, 0, FIXED_TIME];
  block.write(name, 0, NAME_LENGTH);
  octal(mode, 100, 7);
  octal(owner, 108, 7);
  octal(group, 116, 7);
  octal(size, 124, 11);
  octal(time, 136, 11);
  block.write(kind, 156);
  block.write(target, 157, NAME_LENGTH);
  block.write("ustar  ", 257);
  // The checksum counts its own field as spaces.
  const checksum = block.fill(" ", 148, 156).reduce((sum, byte) => sum + byte, 0);
  octal(checksum, 148, 6);
  return block;
}

function padding(size: number): Buffer {
  return Buffer.alloc((BLOCK - (size % BLOCK)) % BLOCK);
}
