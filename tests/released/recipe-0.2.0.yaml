## To change a value, remove the one # before it, and before the keys that it stands under.
## --real adapts only the keys that you have not set. docs/recipes.md has all of them.
extends: vietnamese

count: 10000                           # lines to make
#seed: 0                               # another seed gives other lines
#height: 64                            # of every image, from 48 to 256 pixels

## Relative shares. The pen is far faster than the models.
#generators:
#  pen: {share: 0.9}
#  emuru: {share: 0.05}
#  constant: {share: 0.05}

#text:
#  files: []                           # your own lines in place of the recipe's, as in [corpus.txt]
#  max_length: 80                      # longer lines wrap; at most 256
#  extra_characters: ""                # allowed beside the recipe's alphabet

## Each writer draws one value from each range. Lengths are in heights of a small letter.
#pen:
#  fonts: []                           # folders of fonts, for more letter forms
#  looseness: [0.1, 1.05]              # [0, 0] gives careful hands only
#  joined_share: 0.7                   # writers who join their letters
#  slant: [-0.25, 0.5]                 # above 0 leans to the right
#  letter_width: [0.7, 1.6]            # a factor
#  stroke_width: [0.07, 0.2]           # from a fine liner to a felt pen

## A single number is the share of lines that get the effect.
#augment:
#  rules: 0.25                         # ruled, squared or dotted paper
#  borders: 0.08                       # the boxes of a form
#  neighbours: 0.15                    # bits of the lines above and below
#  tinted_paper: 0.75                  # the others are white
#  coloured_ink: 0.65                  # the others are black or grey
#  blur: 0.2                           # out of focus
#  jpeg_quality: [60, 92]              # lowest and highest

#shards:
#  max_lines: 5000                     # lower it for more shards, and so more workers
