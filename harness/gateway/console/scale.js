// An episode's time axis. A second is one unit, and a long silence is folded to a fixed width.

const LONGEST_S = 10;

export class Scale {
  /** @type {{at: number, x: number}[]} */
  #moments;
  /** @type {{from: number, to: number}[]} */
  folds = [];

  /** @param {number} start */
  constructor(start) {
    this.#moments = [{ at: start, x: 0 }];
  }

  /** @param {number} at When something happened. The places of earlier moments never change. */
  add(at) {
    const last = this.#moments[this.#moments.length - 1];
    if (at <= last.at) return;
    if (at - last.at > LONGEST_S) this.folds.push({ from: last.at, to: at });
    this.#moments.push({ at, x: this.place(at) });
  }

  /** @param {number} at */
  place(at) {
    const moment = this.#moments.findLast((each) => each.at <= at) ?? this.#moments[0];
    return moment.x + Math.min(Math.max(at - moment.at, 0), LONGEST_S);
  }

  /** @param {number} x */
  time(x) {
    const index = this.#moments.findLastIndex((each) => each.x <= x);
    const [before, after] = [this.#moments[index], this.#moments[index + 1]];
    if (!after) return before.at + x - before.x;
    return before.at + ((x - before.x) / (after.x - before.x)) * (after.at - before.at);
  }
}
