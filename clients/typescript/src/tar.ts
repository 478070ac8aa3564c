/** GNU tar, byte for byte as `reach job submit` writes it, since a repeated job is known by its bundle's bytes. */

import { createReadStream } from "node:fs";
import { lstat, readlink } from "node:fs/promises";
import { join } from "node:path";
import type { Folder } from "./folder.js";
import { bytesOf, type Raw, toRaw } from "./raw.js";
import type { Stream } from "./types.js";

const BLOCK = 512;
const NAME_LENGTH = 100;
const FIXED_TIME = 1153704088;
const KIND = { file: "0", link: "2", folder: "5", longTarget: "K", longName: "L" };

interface Entry {
  kind: string;
  name: Raw;
  mode: number;
  size?: number;
  target?: Raw;
}

export async function* tar({ root, entries }: Folder): Stream<Uint8Array> {
  for (const name of entries) {
    const path = bytesOf(join(root, name));
    const stats = await lstat(path);
    const mode = stats.isDirectory() || stats.mode & 0o100 ? 0o755 : 0o644;
    if (stats.isDirectory()) {
      yield headers({ kind: KIND.folder, name, mode });
    } else if (stats.isSymbolicLink()) {
      yield headers({ kind: KIND.link, name, mode, target: await readlink(path, "latin1") });
    } else {
      yield headers({ kind: KIND.file, name, mode, size: stats.size });
      if (stats.size > 0) yield* contents(path, stats.size);
    }
  }
  yield Buffer.alloc(2 * BLOCK);
}

async function* contents(path: Buffer, size: number): Stream<Uint8Array> {
  const file = createReadStream(path, { end: size - 1 });
  yield* file;
  if (file.bytesRead < size) throw new Error(`${path} shrank while it was being sent.`);
  yield padding(size);
}

/** What does not fit its field goes ahead as an entry of its own. */
function headers(entry: Entry): Buffer {
  const ahead = [];
  let name = entry.name;
  if (name.length > NAME_LENGTH) {
    ahead.push(overflow(KIND.longName, name));
    name = shortenedName(name);
  }
  const givenTarget = entry.target ?? "";
  let target = plainTarget(givenTarget);
  if (target.length > NAME_LENGTH) {
    ahead.push(overflow(KIND.longTarget, givenTarget));
    target = wholeParts(target);
  }
  return Buffer.concat([...ahead, header({ ...entry, name, target }, FIXED_TIME, octal(0, 7))]);
}

function overflow(kind: string, text: Raw): Buffer {
  const size = text.length + 1;
  const entry = { kind, name: "././@LongLink", mode: 0o644, size };
  return Buffer.concat([header(entry, 0, ""), bytesOf(`${text}\0`), padding(size)]);
}

/** It ends with a whole character, and is laid over the parts that fit. */
function shortenedName(name: Raw): Raw {
  let start = name.slice(0, NAME_LENGTH);
  while (toRaw(bytesOf(start).toString()) !== start) start = start.slice(0, -1);
  start = `${start.replace(/\/\.$/, "")}\0`;
  return start + wholeParts(name).slice(start.length);
}

/** As many as fit the field, with the slash after them. */
function wholeParts(path: Raw): Raw {
  return path.slice(0, path.lastIndexOf("/", NAME_LENGTH) + 1);
}

function plainTarget(target: Raw): Raw {
  const parts = target.split("/").filter((part, index) => index === 0 || (part !== "" && part !== "."));
  return parts.join("/") + (target.endsWith("/") ? "/" : "");
}

function header({ kind, name, mode, size = 0, target = "" }: Entry, time: number, device: string): Buffer {
  const block = Buffer.alloc(BLOCK);
  const [owner, group] = [0, 0];
  block.write(name, 0, NAME_LENGTH, "latin1");
  block.write(octal(mode, 7), 100);
  block.write(octal(owner, 7), 108);
  block.write(octal(group, 7), 116);
  block.write(octal(size, 11), 124);
  block.write(octal(time, 11), 136);
  block.write(kind, 156);
  block.write(target, 157, NAME_LENGTH, "latin1");
  block.write("ustar  ", 257);
  block.write(device + device, 329);
  // The checksum counts its own field as spaces.
  const checksum = block.fill(" ", 148, 156).reduce((sum, byte) => sum + byte, 0);
  block.write(octal(checksum, 7), 148);
  return block;
}

function octal(value: number, digits: number): string {
  return `${value.toString(8).padStart(digits, "0")}\0`;
}

function padding(size: number): Buffer {
  return Buffer.alloc((BLOCK - (size % BLOCK)) % BLOCK);
}
