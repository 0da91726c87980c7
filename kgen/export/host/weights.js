// Streams a safetensors file onto the device. It is never held whole: each piece is uploaded as it arrives.

const PIECE_BYTES = 1 << 22;
// After this much, loading waits for the device, since a browser keeps a copy of each upload until it is done.
const BYTES_IN_FLIGHT = 1 << 26;
// The format's own limit.
const LONGEST_HEADER = 1e8;

const weightsError = (message) => failure({error: "weights"}, `${MANIFEST.weights_file.name} ${message}`);

/** Reads exact numbers of bytes from a stream. */
class ByteReader {
  position = 0;
  #reader;
  #chunk = new Uint8Array(0);

  constructor(stream) {
    this.#reader = stream.getReader();
  }

  /** Fills `bytes`, and gives them. */
  async read(bytes) {
    for (let filled = 0; filled < bytes.length; ) {
      if (await this.isAtEnd()) throw weightsError(`is cut short, at ${this.position} bytes`);
      const count = Math.min(this.#chunk.length, bytes.length - filled);
      bytes.set(this.#chunk.subarray(0, count), filled);
      this.#chunk = this.#chunk.subarray(count);
      filled += count;
      this.position += count;
    }
    return bytes;
  }

  /** Whether the stream has no more bytes. */
  async isAtEnd() {
    while (!this.#chunk.length) {
      const {done, value} = await this.#reader.read().catch((error) => {
        throw weightsError(`is cut short: ${error.message}`);
      });
      if (done) return true;
      this.#chunk = value;
    }
    return false;
  }

  close() {
    this.#reader.cancel().catch(() => {});
  }
}

/** The file as a stream, from a URL, a Response, a Blob or its bytes. By default it lies beside this module. */
async function openWeights(source = new URL(encodeURIComponent(MANIFEST.weights_file.name), import.meta.url)) {
  if (typeof source === "string" || source instanceof URL) {
    source = await fetch(source).catch((error) => {
      throw weightsError(`cannot be fetched from ${source}: ${error.message}`);
    });
  }
  const response = source instanceof Response ? source : new Response(source);
  if (!response.ok) throw weightsError(`is missing: ${response.url} gives the status ${response.status}`);
  return new ByteReader(response.body ?? new Blob().stream());
}

/** Where each of the manifest's weights lies in the file's data, in the file's order, and where that data ends. */
async function readHeader(reader) {
  const length = new DataView((await reader.read(new Uint8Array(8))).buffer).getBigUint64(0, true);
  // A server that lacks a file often answers with a web page.
  if (length > LONGEST_HEADER) throw weightsError("is no safetensors file");
  const text = new TextDecoder().decode(await reader.read(new Uint8Array(Number(length))));
  let header;
  try {
    header = new Map(Object.entries(JSON.parse(text)));
  } catch {
    throw weightsError("is no safetensors file");
  }
  const id = header.get("__metadata__")?.["kgen.weights"] ?? MANIFEST.weights_file.id;
  if (id !== MANIFEST.weights_file.id) throw weightsError("holds the weights of another bundle");
  const places = MANIFEST.weights.map(({name, key = name, dtype, shape, role}) => {
    const found = header.get(key), tensor = describeTensor(name, dtype, shape);
    if (!found) throw weightsError(`has no tensor ${key}`);
    const has = `${found.dtype}[${found.shape}]`.toLowerCase(), wanted = `${dtype}[${shape}]`;
    if (has !== wanted) throw weightsError(`has ${key} as ${has}, and it must be ${wanted}`);
    const [start, end] = Array.isArray(found.data_offsets) ? found.data_offsets : [];
    if (!isInteger(start, 0, Infinity) || end - start !== tensor.bytes) throw weightsError(`is damaged at ${key}`);
    return {tensor, role, start};
  });
  const end = [...header.values()].reduce((most, entry) => Math.max(most, entry?.data_offsets?.[1] ?? 0), 0);
  return {places: places.sort((a, b) => a.start - b.start || a.tensor.bytes - b.tensor.bytes), end};
}

/** The weights and the state as resident tensors, by name. A state also keeps its `initial` pieces that are not zero. */
async function loadWeights(device, {weights: source, onProgress}) {
  const reader = await openWeights(source), resident = new Map(), piece = new Uint8Array(PIECE_BYTES);
  try {
    const {places, end} = await readHeader(reader), first = reader.position;
    const total = first + Math.max(0, ...places.map(({tensor, start}) => start + tensor.bytes));
    let waitedAt = 0;
    for (const {tensor, role, start} of places) {
      if (first + start < reader.position) throw weightsError(`is damaged at ${tensor.name}`);
      while (reader.position < first + start) await reader.read(piece.subarray(0, first + start - reader.position));
      await watched(device, () => resident.set(tensor.name, makeResident(device, tensor, role === "state")));
      if (role === "state") tensor.initial = [];
      for (let offset = 0; offset < tensor.bytes; offset += PIECE_BYTES) {
        const bytes = await reader.read(piece.subarray(0, tensor.bytes - offset));
        writeResident(device, tensor, offset, bytes);
        if (tensor.initial && bytes.some(Boolean)) tensor.initial.push([offset, bytes.slice()]);
        onProgress?.({loaded: reader.position, total});
        if (reader.position - waitedAt < BYTES_IN_FLIGHT) continue;
        await device.queue.onSubmittedWorkDone();
        waitedAt = reader.position;
      }
    }
    // Bytes that were put in on the way have moved the weights. Unused tensors at the end are not worth waiting for.
    if (reader.position === first + end && !(await reader.isAtEnd())) {
      throw weightsError("is damaged: it is longer than its header says");
    }
    return resident;
  } catch (error) {
    resident.forEach(destroyResident);
    throw error;
  } finally {
    reader.close();
  }
}
